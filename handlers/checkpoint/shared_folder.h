#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include <lockstep/distributed/world.h>
#include <lockstep/handlers/checkpoint/folder.h>

namespace lockstep::detail {

/// The folder of a job's checkpoints, as this rank names it.
struct SharedFolder {
  std::filesystem::path path;
  bool is_shared = false;  ///< Whether every rank can write to rank 0's. Otherwise only that rank uses it.
  int first_outsider = 0;  ///< If it is not, the first rank that cannot.

  /// A collective, for a folder that rank 0 has made.
  static SharedFolder probe(const World& world, const std::filesystem::path& path);
};

/// The name of the newest whole checkpoint, or nothing if the folder has none. Damaged ones are named and marked.
/// Second copies take their place in rank 0's `locked` folder, or else they are passed over, and it is an error if
/// there are no others. A collective.
std::optional<std::string> newest_whole(const World& world, const SharedFolder& folder, CheckpointFolder* locked);

}  // namespace lockstep::detail
