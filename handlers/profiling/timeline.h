#pragma once

#include <filesystem>
#include <memory>

#include <lockstep/engine/engine_base.h>
#include <lockstep/handlers/profiling/verdict.h>

namespace lockstep {

struct TimelineOptions {
  /// Rank 0 writes a Chrome trace there, which Perfetto opens too. It has a lane for each rank.
  std::filesystem::path trace;

  /// The trace holds so many of a run's first iterations, and is written once they are over. The verdict covers all.
  int64_t trace_iterations = 200;

  /// Whether rank 0 prints the verdict when a run completes, or a signal stops it.
  bool print = true;
};

/// Records what each rank does: the fetch, forward, backward, each collective, the update and each handler, with those
/// of an evaluator that a handler runs. On a GPU, times are those of its streams. Attach it on every rank. A process
/// records one timeline at a time.
class Timeline {
 public:
  explicit Timeline(TimelineOptions options = {});

  void attach_to(EngineBase& engine) &;

  /// That of the latest run that completed, the same on all ranks.
  [[nodiscard]] const TimelineVerdict& verdict() const;

 private:
  class Recorder;
  std::shared_ptr<Recorder> recorder_;
};

}  // namespace lockstep
