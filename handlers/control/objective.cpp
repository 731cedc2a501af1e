#include <lockstep/handlers/control/objective.h>

#include <cmath>
#include <ranges>

#include <lockstep/core/log.h>

namespace lockstep {
namespace {

std::function<double()> reader_of(const EngineBase& engine, const std::string& metric) {
  // The state stays where it is if the engine is moved.
  return [&metrics = engine.state().metrics, metric]() -> double {
    const auto found = metrics.find(metric);
    if (found != metrics.end()) return found->second;
    detail::fail("the score is the metric ", quote(metric), ", but its engine has computed only [",
                 detail::join(std::views::keys(metrics)),
                 "]. Check the name, and attach what reads the score after the handler that computes it");
  };
}

}  // namespace

Objective minimize(std::function<double()> score) {
  return {.score = std::move(score), .lower_is_better = true};
}

Objective maximize(std::function<double()> score) {
  return {.score = std::move(score), .lower_is_better = false};
}

Objective minimize(const EngineBase& engine, const std::string& metric) {
  return {.score = reader_of(engine, metric), .lower_is_better = true, .detail_source = &engine.state()};
}

Objective maximize(const EngineBase& engine, const std::string& metric) {
  return {.score = reader_of(engine, metric), .lower_is_better = false, .detail_source = &engine.state()};
}

namespace detail {

BestScore::BestScore(std::string owner, Objective objective, const Rule& rule)
    : owner_(std::move(owner)), objective_(std::move(objective)), rule_(rule) {
  if (!objective_.score) fail(owner_, " needs a score function");
  if (!(rule.margin >= 0)) fail(owner_, "'s margin must be at least 0, not ", rule.margin);
}

double BestScore::read_score(const EngineBase& engine) const {
  const double own = objective_.score();
  const double score = engine.world() ? engine.world()->labelled(owner_ + "'s score").broadcast(own) : own;
  if (std::isnan(score) && (!engine.world() || engine.world()->rank() == 0)) {
    log::warning(owner_, "'s score is NaN after iteration ", engine.state().iteration, ", which is no improvement");
  }
  return score;
}

void BestScore::note(double score) {
  double gain = std::isnan(score) ? 0 : INFINITY;
  double needed = 0;
  if (best_) {
    gain = objective_.lower_is_better ? *best_ - score : score - *best_;
    needed = rule_.relative && std::isfinite(*best_) ? rule_.margin * std::abs(*best_) : rule_.margin;
  }
  failures_ = gain > needed ? 0 : failures_ + 1;
  if (gain > (rule_.cumulative ? needed : 0)) best_ = score;
}

void BestScore::reset() {
  best_.reset();
  failures_ = 0;
}

StateDict BestScore::state_dict() const {
  StateDict state;
  if (best_) state.set("best", *best_);
  state.set("failures", failures_);
  return state;
}

void BestScore::load_state_dict(const StateDict& state) {
  best_ = state.contains("best") ? std::optional(state.get<double>("best")) : std::nullopt;
  failures_ = state.get<int64_t>("failures");
}

}  // namespace detail
}  // namespace lockstep
