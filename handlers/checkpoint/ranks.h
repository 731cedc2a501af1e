#pragma once

#include <algorithm>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include <lockstep/core/file.h>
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

/// Copies the `source` of rank `root` to each rank that passes a `destination`, a block at a time. A collective.
inline void broadcast_file(const World& world, int root, const std::filesystem::path& source,
                           const std::optional<std::filesystem::path>& destination) {
  constexpr uint64_t kBlockBytes = uint64_t{16} << 20U;
  std::optional<InputFile> input;
  std::optional<OutputFile> output;
  if (world.rank() == root) input.emplace(source);
  if (destination) output.emplace(*destination);
  const uint64_t size = world.broadcast(input ? input->size() : 0, root);
  for (uint64_t offset = 0; offset < size; offset += kBlockBytes) {
    std::string block(input ? std::min(kBlockBytes, size - offset) : 0, '\0');
    if (input) input->read(offset, block.data(), block.size());
    block = world.broadcast(block, root);
    if (output) output->append(block);
  }
  if (output) output->commit();
}

}  // namespace lockstep::detail
