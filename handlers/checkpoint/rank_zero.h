#pragma once

#include <functional>
#include <string>

#include <lockstep/distributed/world.h>

namespace lockstep::detail {

/// Runs `work` on rank 0, and gives every rank its result or its error.
std::string on_rank_zero_for_all(const World& world, const std::function<std::string()>& work);

}  // namespace lockstep::detail
