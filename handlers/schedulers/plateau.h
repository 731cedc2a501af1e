#pragma once

#include <optional>
#include <string>
#include <vector>

#include <lockstep/handlers/control/objective.h>
#include <lockstep/handlers/schedulers/target.h>

namespace lockstep {

struct PlateauOptions {
  double factor = 0.1;

  /// How many scores in a row may fail to improve. The next one lowers the rate.
  int64_t patience = 10;

  /// What an improvement must beat the best score by: a share of it, or with `relative` off an amount.
  double margin = 1e-4;
  bool relative = true;

  /// How many scores after a reduction are not held against the patience.
  int64_t cooldown = 0;

  double least_rate = 0;

  Trigger when = Event::EpochCompleted;

  // As in SchedulerOptions. The history gets an entry for each score.
  std::optional<size_t> group;
  std::string history;
  Optimizer* optimizer = nullptr;
};

/// Multiplies the learning rates by a factor when a score has stopped improving. Attach it to the trainer on every
/// rank, after the handler that computes the score. Rank 0's score counts.
class ReduceOnPlateau {
 public:
  explicit ReduceOnPlateau(Objective objective, const PlateauOptions& options = {});

  void attach_to(EngineBase& engine) &;

  /// The rate after each of `scores`, in a new run that starts at `rate`.
  [[nodiscard]] std::vector<double> simulate(double rate, const std::vector<double>& scores) const;

  [[nodiscard]] StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  void restart();
  std::vector<double> judge(double score, std::vector<double> rates);

  PlateauOptions options_;
  detail::BestScore best_score_;
  detail::SchedulerTarget target_;
  int64_t cooldown_left_ = 0;
};

}  // namespace lockstep
