#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include <lockstep/distributed/data_parallel.h>

namespace lockstep {

struct ScoredCheckpoint {
  /// A folder, of which `load_weights` takes the model's own weights.
  std::filesystem::path path;
  double score = 0;
  int64_t iteration = 0;
  int64_t epoch = 0;
};

/// The whole checkpoint with the best score in a Checkpointer's folder, or nothing if none has a score. Of equals it is
/// the oldest. Call it where the folder is, after the run.
std::optional<ScoredCheckpoint> best_checkpoint(const std::filesystem::path& folder);

/// Gives every rank's model the parameters and buffers that got that checkpoint's score, which may be a
/// WeightAverage's, and throws if there is none. A collective, in which only rank 0 reads the folder.
///
/// `part` chooses them instead: "model", or the name under which an average is saved, such as "WeightAverage". Without
/// it, a checkpoint of release 0.1.0 gives the model's own.
ScoredCheckpoint load_best_weights(DataParallelBase model, const std::filesystem::path& folder,
                                   const std::string& part = "");

}  // namespace lockstep
