#include <lockstep/handlers/schedulers/step_event.h>

#include <lockstep/engine/supervised.h>

namespace lockstep::detail {

Trigger step_event(EngineBase& engine, const std::string& handler, const std::string& option) {
  if (engine.hooks().is_mid_step) return kOptimizerStepped;
  const auto lags = [](const State& state, int64_t optimizer_steps) { return optimizer_steps < state.iteration; };
  engine.on(kOptimizerStepped.when(lags), handler, [handler, option] {
    fail("this engine's optimizer does not step in every iteration, so set the ", handler, "'s ", quote(option),
         " to kOptimizerStepped or to IterationCompleted");
  });
  return Event::IterationCompleted;
}

}  // namespace lockstep::detail
