#pragma once

#include <optional>
#include <string>
#include <vector>

#include <lockstep/handlers/schedulers/schedule.h>
#include <lockstep/handlers/schedulers/target.h>

namespace lockstep {

struct SchedulerOptions {
  /// As `Optimizer::option` names it: "lr", "momentum", "weight_decay", "beta1" and so on.
  std::string option = "lr";

  /// By default, all groups.
  std::optional<size_t> group;

  /// The event that ends one of the schedule's steps, such as EpochCompleted. By default it is a supervised trainer's
  /// optimizer step, and any other engine's iteration.
  std::optional<Trigger> advance;

  /// Makes the schedule a factor on each group's own value. A change that something else makes to that value, as
  /// ReduceOnPlateau does, then carries on.
  bool relative = false;

  /// Group k gets the scheduled value divided by this to the power of k. See `layer_groups`.
  double discriminative_factor = 1;

  /// The name under which `state().parameter_history` gets the groups' values for each step. Empty for none.
  std::string history;

  /// By default the engine's. It must outlive the engine's runs.
  Optimizer* optimizer = nullptr;
};

/// Sets an optimizer's option from a schedule. A step's value is set before any IterationStarted handler of that step,
/// and stays until the next step begins. Attach it on every rank.
class Scheduler {
 public:
  explicit Scheduler(Schedule schedule, const SchedulerOptions& options = {});

  /// With a schedule for each group.
  static Scheduler per_group(std::vector<Schedule> schedules, const SchedulerOptions& options = {});

  void attach_to(EngineBase& engine) &;

  /// The steps that are done. A run that is not resumed starts again from 0.
  [[nodiscard]] int64_t steps() const { return steps_; }

  [[nodiscard]] const SchedulerOptions& detail_options() const { return options_; }

  [[nodiscard]] StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  void apply(State& state);
  void follow_changes();

  std::vector<Schedule> schedules_;
  bool is_per_group_ = false;
  SchedulerOptions options_;
  detail::SchedulerTarget target_;

  int64_t steps_ = 0;
  bool is_applied_ = false;

  // If relative: each group's value for a factor of 1, and the one that was last set.
  std::vector<double> bases_;
  std::vector<double> written_;
};

}  // namespace lockstep
