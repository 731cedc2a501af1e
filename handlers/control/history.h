#pragma once

#include <map>
#include <string>

#include <lockstep/engine/engine_base.h>

namespace lockstep {

/// Keeps each of an engine's metrics as it stands at the end of each epoch, or of a run that ends within one. It does
/// not matter whether the metrics are attached before or after it.
class History {
 public:
  /// One metric's values, by epoch.
  using Series = std::map<int64_t, MetricValue>;

  void attach_to(EngineBase& engine) &;

  /// Also keeps the metrics of each of `evaluator`'s runs, as "PREFIX/NAME", under the epoch of this history's engine.
  void watch(EngineBase& evaluator, const std::string& prefix) &;

  /// Throws if that metric has had no value.
  [[nodiscard]] const Series& at(const std::string& metric) const;
  [[nodiscard]] const std::map<std::string, Series>& all() const { return series_; }

  [[nodiscard]] StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  void record(const State& source, const std::string& prefix);

  const State* state_ = nullptr;
  std::map<std::string, Series> series_;
};

}  // namespace lockstep
