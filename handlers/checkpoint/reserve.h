#pragma once

#include <vector>

#include <lockstep/engine/engine_base.h>
#include <lockstep/handlers/checkpoint/snapshot.h>

// A validation runs within one of the trainer's handlers, where no checkpoint can be taken: some handlers have run, and
// others await the step's output or the score. So the state from before it is kept at hand, to be written if a signal
// comes. The resumed run does all that followed again.

namespace lockstep::detail {

struct Reserve {
  Manifest manifest;
  Snapshot snapshot;

  /// The snapshot's tensors that are still the run's own, with what they held.
  std::vector<std::pair<at::Tensor, FileSum>> borrowed = {};

  /// Whether it is a copy, and has not yet been kept past the end of a step.
  bool may_outlast_step = false;

  /// One that outlasts a step, for the memory of a copy.
  static Reserve copy_of(Manifest manifest, Snapshot snapshot);

  /// One that copies only small tensors, for handlers that leave the others alone.
  static Reserve loan_of(Manifest manifest, Snapshot snapshot);

  [[nodiscard]] bool is_intact() const;
};

/// Whether all ranks' tensors can be written. A tracked one may be undefined until the first validation. A collective.
bool can_be_written(const Snapshot& snapshot, const World& world);

/// Whether one of this rank's handlers is likely to run another engine in the next optimizer step, which takes up to
/// so many `iterations`, or at the end of an epoch that it completes.
bool expects_validation(EngineBase& engine, int64_t iterations);

}  // namespace lockstep::detail
