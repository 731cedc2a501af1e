#include <lockstep/handlers/control/early_stopping.h>

#include <lockstep/core/log.h>

namespace lockstep {

EarlyStopping::EarlyStopping(Objective objective, const EarlyStoppingOptions& options)
    : options_(options),
      best_score_("EarlyStopping", std::move(objective), {options.margin, options.relative, options.cumulative}) {
  if (options.patience < 1) detail::fail("EarlyStopping's patience must be 1 or more, not ", options.patience);
}

void EarlyStopping::attach_to(EngineBase& engine) & {
  engine.on(Event::Started, "EarlyStopping", [this](EngineBase& running) {
    if (!running.state().resumed) reset();
    stop_if_due(running);
  });
  engine.on(options_.when, "EarlyStopping", [this](EngineBase& running) {
    best_score_.note(best_score_.read_score(running));
    stop_if_due(running);
  });
}

void EarlyStopping::stop_if_due(EngineBase& engine) const {
  if (!has_stopped()) return;
  log::info("Stopping early after iteration ", engine.state().iteration, ": the last ", best_score_.failures(),
            " scores have not improved", best() ? detail::concat(" on ", *best()) : "");
  engine.terminate();
}

}  // namespace lockstep
