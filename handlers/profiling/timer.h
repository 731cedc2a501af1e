#pragma once

#include <cstdint>
#include <optional>

#include <lockstep/engine/engine_base.h>

namespace lockstep {

struct TimerOptions {
  /// Sets the timer to 0, running.
  Triggers start = Event::Started;
  Triggers pause = Event::Completed;
  std::optional<Triggers> resume;

  /// Counts a step, for `average`.
  std::optional<Triggers> step;
};

/// Adds up the time between an engine's events, on this rank. On a GPU it is that of the GPU's work between them, and
/// reading it waits for that work.
class Timer {
 public:
  explicit Timer(TimerOptions options = {}) : options_(std::move(options)) {}

  void attach_to(EngineBase& engine) &;

  /// With the interval that is running, if one is.
  [[nodiscard]] Seconds total() const;

  /// For each step, or the total if there was none.
  [[nodiscard]] Seconds average() const;

  [[nodiscard]] int64_t steps() const { return steps_; }

 private:
  void pause() const;
  void add(const std::vector<double>& milliseconds) const;

  TimerOptions options_;
  mutable std::optional<DeferredTimer> intervals_;
  mutable Seconds total_{0};
  int64_t steps_ = 0;
};

}  // namespace lockstep
