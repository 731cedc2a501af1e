#pragma once

#include <string>

#include <lockstep/core/safetensors.h>
#include <lockstep/distributed/world.h>

namespace lockstep::detail {

/// Warns, and returns true, if an entry of a shared object's state differs between rank 0 and a rank that has it too.
/// A collective.
bool warn_if_ranks_differ(const World& world, const std::string& object, const Safetensors& state);

}  // namespace lockstep::detail
