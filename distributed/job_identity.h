#pragma once

#include <string_view>

#include <lockstep/core/identity.h>
#include <lockstep/distributed/world.h>

namespace lockstep::detail {

/// They belong to the process, as its command line does.
void set_program_flags(Identity flags);

/// The program's flags, and those of the world's options that change the result and that start-up does not compare.
Identity job_identity(const World& world);

inline constexpr std::string_view kSameJobAdvice =
    "Start every rank with the same model, options and flags. A flag that is no path, and may differ all the same, "
    "needs Flags::may_differ";

/// Throws on every rank, naming each part in which they differ, its values and their ranks. It blames the first that
/// differs from a lower one, which in an elastic job is a newcomer. A collective.
void check_same_identity(const World& world, const Identity& identity, std::string_view advice = kSameJobAdvice);

}  // namespace lockstep::detail
