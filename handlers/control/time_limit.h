#pragma once

#include <optional>

#include <lockstep/engine/engine_base.h>

namespace lockstep {

struct TimeLimitOptions {
  /// Gives each call of `run` the whole limit, as a job on a cluster's queue needs. Otherwise a resumed run has only
  /// what is left.
  bool per_call = false;
};

/// Ends a run at the first optimizer step, or epoch's end, at which it has run for so long by rank 0's clock.
class TimeLimit {
 public:
  explicit TimeLimit(Seconds limit, const TimeLimitOptions& options = {});

  void attach_to(EngineBase& engine) &;

  [[nodiscard]] StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  void count_time(const EngineBase& engine);
  void stop_if_due(EngineBase& engine) const;

  Seconds limit_;
  TimeLimitOptions options_;
  Seconds used_{0};
  std::optional<Seconds> counted_until_;  ///< Empty while the run is interrupted.
};

}  // namespace lockstep
