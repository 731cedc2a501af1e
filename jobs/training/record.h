#pragma once

#include <lockstep/engine/supervised.h>
#include <lockstep/handlers/schedulers/schedule.h>
#include <lockstep/jobs/job.h>

namespace lockstep::jobs {

/// A run's curves, and where its time went. Checkpoints hold both, so they span the whole run. The time of starting
/// counts from its making.
class Record {
 public:
  void watch(SupervisedEngine& trainer, int64_t steps);

  /// Keeps the evaluator's result under the trainer's step.
  void add_validation(const State& evaluation);
  [[nodiscard]] bool has_validated(int64_t step) const;

  /// The metrics of that validation, by their names. Empty if there was none.
  [[nodiscard]] Json scores_at(int64_t step) const;

  /// Makes the latest validation the one to beat if it beats that, by any accuracy and then by loss.
  bool take_latest_if_better();

  /// After a resume, the one to beat is that of the best checkpoint that is still there.
  void set_best(int64_t step);

  [[nodiscard]] Json curves(const Schedule& learning_rate) const;
  [[nodiscard]] Json seconds() const;

  [[nodiscard]] StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  using Clock = std::chrono::steady_clock;

  const State* trainer_ = nullptr;
  int64_t steps_in_point_ = 1;
  at::Tensor loss_sums_;  ///< On the device, so that no step waits for it.
  Json validations_ = Json::array();
  Json best_;

  Clock::time_point made_ = Clock::now();
  Clock::time_point started_;
  Seconds validating_{0};
  Json earlier_seconds_ = Json::object();
};

}  // namespace lockstep::jobs
