#pragma once

#include <vector>

#include <lockstep/engine/engine_base.h>
#include <lockstep/handlers/checkpoint/snapshot.h>

namespace lockstep::detail {

/// A validation runs within one of the trainer's handlers, where no checkpoint can be taken: some handlers have run,
/// and others await the step's output or the score. So the state from before it is kept in reserve, to be written if a
/// signal comes. The resumed run does all that followed again. Functions that take a `world` are collectives.
class Reserve {
 public:
  /// Makes the boundary before a step want a reserve, if a validation is likely to follow that step.
  void attach_to(EngineBase& engine);

  [[nodiscard]] bool is_empty() const { return !held_; }
  void drop() { held_.reset(); }

  /// A copy outlasts the next step. Otherwise large tensors are only borrowed, in the hope that the handlers leave them
  /// alone. Nothing is kept if it could not be written, as when a tracked tensor is undefined until the first
  /// validation.
  void keep(Snapshot snapshot, bool as_copy, const World& world);

  /// After each optimizer step. A copy from before an epoch's last step stays for the handlers of that epoch's end.
  void note_step(const State& state);

  /// Hands the snapshot over, unless a borrowed tensor has changed on any rank.
  std::optional<Snapshot> take(const World& world);

 private:
  struct Held {
    Snapshot snapshot;
    bool may_outlast_step;
    std::vector<std::pair<at::Tensor, FileSum>> borrowed = {};  ///< With what they held.
  };

  std::optional<Held> held_;
  int64_t step_began_after_ = 0;
  int64_t longest_step_ = 1;  ///< In iterations.
};

}  // namespace lockstep::detail
