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

  /// Makes the schedule a factor on each group's own value, or on what another Scheduler gives it.
  bool relative = false;

  /// Group k gets the scheduled value divided by this to the power of k, in place of its own proportion. See
  /// `layer_groups`.
  double discriminative_factor = 1;

  /// The name under which `state().parameter_history` gets the groups' values for each step. Empty for none.
  std::string history;

  /// By default the engine's. It must outlive the engine's runs.
  Optimizer* optimizer = nullptr;
};

/// Sets an optimizer's option from a schedule. A step's value is set before any IterationStarted handler of that step,
/// and stays until the next step begins. Attach it on every rank.
///
/// Learning rates and weight decays keep their proportions: the schedule is that of the group with the largest. A
/// change that something else makes to a group's value, as ReduceOnPlateau does, carries on as a factor. A second
/// Scheduler of the same groups must be `relative`, unless the engine has already trained: it then takes over.
class Scheduler {
 public:
  explicit Scheduler(Schedule schedule, const SchedulerOptions& options = {});

  /// With a schedule for each group.
  static Scheduler per_group(std::vector<Schedule> schedules, const SchedulerOptions& options = {});

  void attach_to(EngineBase& engine) &;

  /// The steps that are done. A run that is not resumed starts again from 0.
  [[nodiscard]] int64_t steps() const { return steps_; }

  [[nodiscard]] StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  /// The engine's Schedulers of one option of one optimizer, which decide its values together.
  using Team = std::vector<Scheduler*>;

  [[nodiscard]] Team team_in(const EngineBase& engine);

  /// The one that is not relative, and whose schedule that group follows. Null if there is none.
  [[nodiscard]] static const Scheduler* leader_of(const Team& team, size_t group);

  void refuse_rivals(const EngineBase& engine);
  void keep_proportions_across_resumes(EngineBase& engine);
  void read_bases(const Team& team);
  void choose_reference(const Team& team);
  void follow_changes();
  std::vector<double> apply(const Team& team);

  /// The schedule's present value for the target's group at `index`, before its base.
  [[nodiscard]] double scheduled(size_t index) const;
  [[nodiscard]] double value_of(const Team& team, size_t index) const;

  std::vector<Schedule> schedules_;
  bool is_per_group_ = false;
  SchedulerOptions options_;
  detail::SchedulerTarget target_;

  int64_t steps_ = 0;
  bool is_applied_ = false;

  // A group's value is the schedule's, times its base, and divided by the reference if there is one.
  std::vector<double> bases_;
  std::optional<double> reference_;

  std::vector<double> written_;  ///< What Schedulers last set. Any other value is a change to follow.
  std::vector<double> loaded_;   ///< The values at the checkpoint, until they are restored.
  bool is_outdated_ = false;     ///< Whether the present step's values were set without the proportions.
};

}  // namespace lockstep
