#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace lockstep {

class EngineBase;
class Event;
struct State;

/// The points in a run that have no event, for handlers that save, restore or measure it. Add a function to a list;
/// each list is called in order, on every rank, and what a function refers to must outlive the engine's runs.
struct EngineHooks {
  /// A point between iterations at which all ranks stand with all handlers run, so that the state can be saved.
  struct Boundary {
    enum class After : uint8_t { Start, Iteration, Epoch, Run };

    After after;

    // Whether any rank has called the engine's `request_save`, or `request_save_and_exit`, since the last boundary.
    bool wants_save = false;
    bool wants_exit = false;
    bool detail_wants_reserve = false;
  };

  /// Before Started, once the limits and the data are known. This is where a checkpoint is loaded.
  std::vector<std::function<void(EngineBase&)>> before_run;

  /// After all of those.
  std::vector<std::function<void(EngineBase&)>> after_restoring;
  std::vector<std::function<void(EngineBase&, const Boundary&)>> at_boundary;

  /// When a run goes on in place after an interrupt, which calls neither `before_run` nor `after_restoring`.
  std::vector<std::function<void()>> on_continue;

  /// When a signal has stopped the run, on all ranks together.
  std::vector<std::function<void()>> on_stop;

  /// Whenever `run` returns or throws. They must not throw, or call a collective.
  std::vector<std::function<void()>> after_run;

  /// Asked before a checkpoint. If any says no, on any rank, none is taken. They must not call a collective.
  std::vector<std::function<bool()>> is_fit_to_save;

  /// Whether gradients are still being accumulated, which no checkpoint holds. Set it if your own step accumulates, and
  /// fire `kOptimizerStepped`: checkpoints and time limits then wait for the step's end, and schedulers follow it.
  std::function<bool()> is_mid_step;
  [[nodiscard]] bool is_between_steps() const { return !is_mid_step || !is_mid_step(); }

  /// Of the weights, for checkpoints to record and log. A collective. A supervised trainer sets it in exact mode.
  std::function<std::string()> fingerprint;

  /// At each boundary of an engine on the same ranks that runs within this one's run, as a validation does.
  std::vector<std::function<void(EngineBase&, EngineBase& inner, const Boundary&)>> detail_at_inner_boundary;

  /// Before the events that end an epoch or the run, of which it gets the last. The state can still be saved there.
  std::vector<std::function<void(EngineBase&, const Event&)>> detail_before_ending;

  /// When a checkpoint has got its score, with the state of the engine that computed it, if that is known.
  std::vector<std::function<void(const State*)>> detail_on_score;
};

}  // namespace lockstep
