#pragma once

#include <functional>
#include <optional>
#include <string>

#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep::detail {

inline const LaunchInfo& launch_of(const World& world) {
  return Dispatch::job(world).launch();
}

/// A collective.
inline std::optional<int> first_rank_where(const World& world, bool holds_here) {
  const int first = world.all_reduce(holds_here ? world.rank() : world.size(), ReduceOp::Min);
  return first < world.size() ? std::optional(first) : std::nullopt;
}

/// Runs `work` on rank 0, and gives every rank its result or its error.
inline std::string on_rank_zero_for_all(const World& world, const std::function<std::string()>& work) {
  std::string reply;
  try {
    if (world.rank() == 0) reply = '+' + work();
  } catch (...) {
    reply = '-' + message_of();
  }
  reply = world.labelled("rank 0's work on checkpoints").broadcast(reply);
  if (reply.starts_with('-')) throw SharedError(reply.substr(1), Dispatch::group(world).members().front());
  return reply.substr(1);
}

}  // namespace lockstep::detail
