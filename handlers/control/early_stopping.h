#pragma once

#include <optional>

#include <lockstep/handlers/control/objective.h>

namespace lockstep {

struct EarlyStoppingOptions {
  /// The run ends when this many scores in a row have not improved.
  int64_t patience = 3;

  /// What an improvement must beat the best score by: an amount, or if `relative` a share of it.
  double margin = 0;
  bool relative = false;

  /// Measures from the last improvement, so that gains within the margin add up.
  bool cumulative = false;

  Trigger when = Event::EpochCompleted;
};

/// Ends a run when a score has stopped improving. Attach it to the trainer on every rank, after the handler that
/// computes the score. Rank 0's score counts. A run that it has ended ends again at once when it is resumed.
class EarlyStopping {
 public:
  explicit EarlyStopping(Objective objective, const EarlyStoppingOptions& options = {});

  void attach_to(EngineBase& engine) &;

  [[nodiscard]] bool has_stopped() const { return best_score_.failures() >= options_.patience; }
  [[nodiscard]] std::optional<double> best() const { return best_score_.best(); }

  /// Forgets the scores, so that a stopped run can go on with another stage.
  void reset() { best_score_.reset(); }

  [[nodiscard]] StateDict state_dict() const { return best_score_.state_dict(); }
  void load_state_dict(const StateDict& state) { best_score_.load_state_dict(state); }

 private:
  void stop_if_due(EngineBase& engine) const;

  EarlyStoppingOptions options_;
  detail::BestScore best_score_;
};

}  // namespace lockstep
