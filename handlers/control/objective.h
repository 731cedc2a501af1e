#pragma once

#include <functional>
#include <optional>
#include <string>

#include <lockstep/engine/engine_base.h>

namespace lockstep {

/// A score, and which way is better. The function is called on every rank, so it may call collectives.
struct Objective {
  std::function<double()> score;
  bool lower_is_better = false;
  const State* detail_source = nullptr;  ///< That of the engine whose metric it is.
};

Objective minimize(std::function<double()> score);
Objective maximize(std::function<double()> score);

// The latest value of one of an engine's metrics. The engine must outlive the objective's use.
Objective minimize(const EngineBase& engine, const std::string& metric);
Objective maximize(const EngineBase& engine, const std::string& metric);

namespace detail {

/// The best score so far, and how many in a row have not improved on it. NaN never does.
class BestScore {
 public:
  struct Rule {
    double margin;
    bool relative;

    /// Whether gains within the margin add up, since they do not count as the best score.
    bool cumulative;
  };

  /// `owner` names the handler in messages.
  BestScore(std::string owner, Objective objective, const Rule& rule);

  /// Rank 0's score, on every rank. A collective.
  [[nodiscard]] double read_score(const EngineBase& engine) const;

  void note(double score);
  void forgive() { failures_ = 0; }
  void reset();

  [[nodiscard]] std::optional<double> best() const { return best_; }
  [[nodiscard]] int64_t failures() const { return failures_; }

  [[nodiscard]] StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  std::string owner_;
  Objective objective_;
  Rule rule_;
  std::optional<double> best_;
  int64_t failures_ = 0;
};

}  // namespace detail
}  // namespace lockstep
