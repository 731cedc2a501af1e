#pragma once

#include <lockstep/handlers/checkpoint/policy/stop_signals.h>
#include <lockstep/handlers/checkpointer.h>

namespace lockstep::detail {

/// When a run is saved, and when it stops. It knows nothing of files or tensors. Signals and clocks differ between
/// ranks, so they go through the engine's exchange, and all ranks decide alike.
class SavePolicy {
 public:
  struct Decision {
    bool saves = false;
    bool scores = false;  ///< Whether that checkpoint competes for `keep_best`.
  };

  /// The `options` must outlive it.
  explicit SavePolicy(const CheckpointOptions& options) : options_(options) {}

  void attach_to(EngineBase& engine, const World& world);

  /// Before each run. A save that an earlier one left undone stays due only if this one `goes_on` from it.
  void begin_run(const EngineBase& engine, bool goes_on);

  /// Call it alike on all ranks.
  void request() { due_.saves = true; }
  void note_saved(const EngineBase& engine) { last_saved_ = engine.now(); }

  /// Hands over what is due at a boundary. Within an optimizer's step that is nothing, unless the run ends there.
  std::optional<Decision> decide(EngineBase& engine, const EngineHooks::Boundary& boundary);

  /// For a boundary of an engine that runs within the trainer's handler. Returns whether the ranks are to stop.
  bool stops_within(EngineBase& inner, const EngineHooks::Boundary& boundary);

  [[nodiscard]] bool is_stopping() const { return is_stopping_; }

  /// False if a handler such as StopOnNan objects on any rank. A collective.
  [[nodiscard]] bool is_fit_to_save(EngineBase& engine) const;

  /// The score of `keep_best`, unless it is not finite.
  [[nodiscard]] std::optional<double> score(EngineBase& engine) const;

  /// At a run's end: whether a signal has come since the last iteration, which then stops the run. A collective.
  bool stops_at_last();

  /// Gives the program its own handlers of the signals back. One that has come stops the next run if it `keeps_signal`.
  void end_run(bool keeps_signal = false);

 private:
  void catch_signals();
  [[nodiscard]] bool has_signal() const { return has_earlier_signal_ || (signals_ && StopSignals::received()); }

  const CheckpointOptions& options_;
  World world_ = World::alone();
  Decision due_;
  Seconds last_saved_{0};
  std::optional<StopSignals> signals_;
  bool has_earlier_signal_ = false;  ///< From before an interrupt or an exception.
  bool is_stopping_ = false;
};

}  // namespace lockstep::detail
