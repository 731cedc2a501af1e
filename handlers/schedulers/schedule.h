#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep {

struct CycleOptions {
  double start = 0;
  double end = 0;

  /// The length of the first cycle, from 2 up.
  int64_t steps = 0;

  // What each cycle's length, start and end are multiplied by for the next. Lengths are rounded down.
  double steps_factor = 1;
  double start_factor = 1;
  double end_factor = 1;

  /// Further steps after each cycle, in a line from its end to the next one's start. They grow as the cycles do.
  int64_t warm_up_steps = 0;
};

struct OneCycleOptions {
  double peak = 0;
  int64_t steps = 0;

  std::optional<double> start;  ///< By default, a 25th of the peak.
  std::optional<double> end;    ///< By default, a 10,000th of the start.

  /// The share of the steps that lead to the peak.
  double rise = 0.3;

  /// Straight lines, in place of half cosines.
  bool linear = false;

  /// Goes back to the start in as many steps as the rise took, and only then on to the end.
  bool three_phase = false;
};

/// A value as a pure function of the step, which counts from 0. A Scheduler applies it, and decides what a step is.
class Schedule {
 public:
  /// A constant.
  Schedule(double value);  // NOLINT(google-explicit-constructor)

  template <class Function>
    requires(std::is_invocable_r_v<double, const Function&, int64_t> && !std::same_as<Function, Schedule>)
  Schedule(Function function) : function_(std::move(function)) {}  // NOLINT(google-explicit-constructor)

  // From `start` at step 0 to `end` at step `steps`, where they stay.
  static Schedule linear(double start, double end, int64_t steps);
  static Schedule cosine(double start, double end, int64_t steps);

  /// A line from 0 to `peak` at step `warm_up_steps`, and half a cosine from there to `end` at `total_steps`.
  static Schedule warm_up_cosine(double peak, int64_t warm_up_steps, int64_t total_steps, double end = 0);

  /// Lines between pairs of a step and a value, level before the first and after the last. A step given twice is a
  /// jump.
  static Schedule piecewise_linear(std::vector<std::pair<int64_t, double>> points);

  // `start`, multiplied by `factor` at every step, at every `period`, or at each of the `milestones`.
  static Schedule exponential(double start, double factor);
  static Schedule step(double start, double factor, int64_t period);
  static Schedule multi_step(double start, double factor, std::vector<int64_t> milestones);

  /// Each cycle goes in a line to its end, halfway through, and back. It takes no warm-up.
  static Schedule linear_cyclical(const CycleOptions& options);

  // Each cycle goes towards its end, in a line or as half a cosine, and the next restarts.
  static Schedule sawtooth(const CycleOptions& options);
  static Schedule cosine_cyclical(const CycleOptions& options);

  /// Smith's one-cycle policy, which has its end at the last of its steps and stays there.
  static Schedule one_cycle(const OneCycleOptions& options);

  /// This schedule before `step`, and from there on `next`, starting at its own step 0.
  [[nodiscard]] Schedule then_at(int64_t step, Schedule next) const;

  /// This schedule, put off by `steps` that rise in a line from `start` towards its first value.
  [[nodiscard]] Schedule with_warm_up(int64_t steps, double start = 0) const;

  [[nodiscard]] double operator()(int64_t step) const;

  /// The first values.
  [[nodiscard]] std::vector<double> simulate(int64_t steps) const;

 private:
  std::function<double(int64_t)> function_;
};

}  // namespace lockstep
