#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include <lockstep/core/state_dict.h>

namespace lockstep {

class EngineBase;

namespace detail {

/// What any rank can ask of all of them. They are exchanged after IterationCompleted and each epoch-level event.
enum Request : uint8_t { kTerminate = 1, kTerminateEpoch = 2, kInterrupt = 4, kSave = 8, kSaveAndExit = 16 };

/// A point between iterations at which all ranks stand with all handlers run, so that the state can be saved.
struct Boundary {
  enum class After : uint8_t { Start, Iteration, Epoch, Run };

  After after;
  unsigned requests;  ///< Those of all ranks.
};

struct TrackedState {
  std::function<StateDict()> save;
  std::function<void(const StateDict&)> load;
};

/// What the library's own handlers need beyond events.
struct EngineHooks {
  /// Before Started, once the limits and the data are known.
  std::vector<std::function<void(EngineBase&)>> before_run;

  /// After all of those, one of which may have loaded a checkpoint.
  std::vector<std::function<void(EngineBase&)>> after_restoring;
  std::vector<std::function<void(EngineBase&, const Boundary&)>> at_boundary;

  /// When a run goes on in place after an interrupt, which passes neither of those.
  std::vector<std::function<void()>> on_continue;

  /// When a signal has stopped the run, on all ranks together.
  std::vector<std::function<void()>> on_stop;

  /// Whenever `run` returns or throws. They must not throw, or call a collective.
  std::vector<std::function<void()>> after_run;

  /// Asked on every rank before a checkpoint. If any says no, on any rank, none is taken.
  std::vector<std::function<bool()>> is_fit_to_save;

  /// Whether a step is still accumulating gradients, which no checkpoint holds.
  std::function<bool()> is_mid_step;
  [[nodiscard]] bool is_between_steps() const { return !is_mid_step || !is_mid_step(); }

  std::map<std::string, TrackedState> tracked;
  unsigned requests = 0;
};

}  // namespace detail
}  // namespace lockstep
