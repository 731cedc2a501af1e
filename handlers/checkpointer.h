#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

#include <lockstep/engine/diverged.h>
#include <lockstep/engine/engine_base.h>
#include <lockstep/handlers/control/objective.h>

namespace lockstep {

/// Saves a checkpoint whenever `when` fires, and keeps the `count` with the best scores. See `best_checkpoint`.
struct KeepBest {
  int64_t count = 1;

  /// Called on every rank, after all of the event's handlers. Rank 0's value counts, unless it is NaN or infinite.
  std::function<double()> score;

  Trigger when = Event::EpochCompleted;
  bool lower_is_better = false;
  const State* detail_source = nullptr;  ///< As an Objective's.

  /// Such as `KeepBest::by(minimize(evaluator, "loss"))`.
  static KeepBest by(Objective objective, int64_t count = 1) {
    return {.count = count,
            .score = std::move(objective.score),
            .lower_is_better = objective.lower_is_better,
            .detail_source = objective.detail_source};
  }
};

struct CheckpointOptions {
  /// If every rank can reach it, each writes and reads its own share. Otherwise all goes through rank 0.
  std::filesystem::path folder;

  /// Goes on from the folder's newest whole checkpoint, or starts from the beginning if it has none. Without this, a
  /// folder that holds checkpoints is an error, unless the launcher has restarted the job that wrote them.
  bool resume = false;

  std::optional<int64_t> every_iterations;
  std::optional<int64_t> every_epochs;

  /// The time between checkpoints, such as `std::chrono::minutes(30)`.
  std::optional<Seconds> every;

  /// Saves after Completed, and waits for that write.
  bool at_end = true;

  /// On SIGTERM, SIGINT or SIGUSR1 to any rank, saves and makes `run` throw Stopped on all.
  bool on_signal = true;

  int64_t keep_last = 2;

  /// Without it, any checkpoints that an earlier job gave a score all stay.
  std::optional<KeepBest> keep_best;

  /// Whether a checkpoint must hold exactly the objects that the engine tracks. Otherwise that is a warning.
  bool strict = true;

  /// Whether the state is copied, and written while training goes on. Otherwise training waits until the operating
  /// system has it, and no memory is needed. By default that is so only if parameters are sharded.
  std::optional<bool> in_background;

  /// Whether a second node keeps a copy of each checkpoint, if the folder is not shared. A resume then survives the
  /// loss of rank 0's disk. By default that is so only in an elastic job.
  std::optional<bool> second_copy = {};
};

/// Saves an engine's run, and resumes it exactly: the engine's state and position in the data, the random generators,
/// attached handlers and all that the engine tracks, as a supervised trainer does its model and optimizer.
///
/// A checkpoint is taken after all of an event's handlers, and not before the optimizer's next step. If writing
/// it fails, training goes on with an error in the log, but the third in a row throws, and so does a run's last.
/// Weights that are not finite are never saved: `run` throws Diverged instead.
class Checkpointer {
 public:
  explicit Checkpointer(CheckpointOptions options);

  void attach_to(EngineBase& engine) &;

  /// Asks for a checkpoint after the present iteration or epoch event. Any one rank may.
  static void request(EngineBase& engine) { engine.request_save(); }

 private:
  class Wiring;
  std::shared_ptr<Wiring> wiring_;
};

}  // namespace lockstep
