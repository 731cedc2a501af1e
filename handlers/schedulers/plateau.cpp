#include <lockstep/handlers/schedulers/plateau.h>

#include <algorithm>

#include <lockstep/core/log.h>

namespace lockstep {

using detail::fail;

ReduceOnPlateau::ReduceOnPlateau(Objective objective, const PlateauOptions& options)
    : options_(options),
      best_score_("ReduceOnPlateau", std::move(objective), {options.margin, options.relative, /*cumulative=*/true}),
      target_(options.optimizer, "lr", options.group, options.history) {
  if (!(options.factor > 0 && options.factor < 1))
    fail("ReduceOnPlateau's factor must be between 0 and 1, not ", options.factor);
  if (options.patience < 0 || options.cooldown < 0 || !(options.least_rate >= 0)) {
    fail("ReduceOnPlateau's patience, cooldown and least_rate cannot be negative, but are ", options.patience, ", ",
         options.cooldown, " and ", options.least_rate);
  }
}

void ReduceOnPlateau::attach_to(EngineBase& engine) & {
  target_.bind(engine);
  engine.on(Event::Started, "ReduceOnPlateau", [this](EngineBase& running) {
    if (!running.state().resumed) restart();
  });
  engine.on(options_.when, "ReduceOnPlateau", [this](EngineBase& running) {
    const std::vector<double> before = target_.read();
    const std::vector<double> after = judge(best_score_.read_score(running), before);
    if (after != before)
      log::info("The score has stopped improving, so the learning rate is now ", detail::join(after));
    target_.write(after);
    target_.record(after, running.state());
  });
}

void ReduceOnPlateau::restart() {
  best_score_.reset();
  cooldown_left_ = 0;
}

std::vector<double> ReduceOnPlateau::judge(double score, std::vector<double> rates) {
  best_score_.note(score);
  if (cooldown_left_ > 0) {
    --cooldown_left_;
    best_score_.forgive();
  }
  if (best_score_.failures() > options_.patience) {
    for (double& rate : rates) rate = std::max(rate * options_.factor, std::min(rate, options_.least_rate));
    cooldown_left_ = options_.cooldown;
    best_score_.forgive();
  }
  return rates;
}

std::vector<double> ReduceOnPlateau::simulate(double rate, const std::vector<double>& scores) const {
  ReduceOnPlateau trial = *this;
  trial.restart();
  std::vector<double> rates;
  for (const double score : scores) {
    rate = trial.judge(score, {rate}).front();
    rates.push_back(rate);
  }
  return rates;
}

StateDict ReduceOnPlateau::state_dict() const {
  StateDict state = best_score_.state_dict();
  state.set("cooldown_left", cooldown_left_);
  return state;
}

void ReduceOnPlateau::load_state_dict(const StateDict& state) {
  best_score_.load_state_dict(state);
  cooldown_left_ = state.get<int64_t>("cooldown_left");
}

}  // namespace lockstep
