#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include <lockstep/distributed/data_parallel.h>

namespace lockstep {

struct ScoredCheckpoint {
  /// A folder, which `load_weights` takes.
  std::filesystem::path path;
  double score = 0;
  int64_t iteration = 0;
  int64_t epoch = 0;
};

/// The whole checkpoint with the best score in a Checkpointer's folder, or nothing if none has a score. Of equals it is
/// the oldest. Call it where the folder is, after the run.
std::optional<ScoredCheckpoint> best_checkpoint(const std::filesystem::path& folder);

/// Gives every rank's model the parameters and buffers of that checkpoint, and throws if there is none. A collective,
/// in which only rank 0 reads the folder.
ScoredCheckpoint load_best_weights(DataParallelBase model, const std::filesystem::path& folder);

}  // namespace lockstep
