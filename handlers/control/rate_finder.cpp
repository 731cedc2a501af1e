#include <lockstep/handlers/control/rate_finder.h>

#include <algorithm>
#include <cmath>

#include <lockstep/core/log.h>
#include <lockstep/handlers/checkpoint/run_state.h>
#include <lockstep/handlers/schedulers/scheduler.h>

namespace lockstep {
namespace {

using detail::fail;

void check(const RateFinderOptions& options, EngineBase& trainer) {
  if (!(options.start > 0 && options.start < options.end && std::isfinite(options.end)))
    fail("find_learning_rate needs 0 < start < end, but they are ", options.start, " and ", options.end);
  if (options.steps < 3) fail("find_learning_rate needs 3 or more steps, not ", options.steps);
  if (!(options.smoothing >= 0 && options.smoothing < 1))
    fail("find_learning_rate's smoothing must be from 0 to below 1, not ", options.smoothing);
  if (!(options.divergence > 1)) fail("find_learning_rate's divergence must be more than 1, not ", options.divergence);
  if (trainer.optimizer() == nullptr || trainer.tracked_states().empty()) {
    fail(
        "find_learning_rate needs an engine that has had set_optimizer, and that tracks the model and the optimizer so "
        "that they can be put back");
  }
}

std::vector<Schedule> schedules_for(const Optimizer& optimizer, const RateFinderOptions& options) {
  const double growth = std::pow(options.end / options.start, 1 / static_cast<double>(options.steps - 1));
  std::vector<Schedule> schedules;
  for (size_t group = 0; group < optimizer.group_count(); ++group) {
    const double first = optimizer.learning_rate(0);
    const double ratio = first > 0 ? optimizer.learning_rate(group) / first : 1;
    schedules.push_back(options.linear ? Schedule::linear(ratio * options.start, ratio * options.end, options.steps - 1)
                                       : Schedule::exponential(ratio * options.start, growth));
  }
  return schedules;
}

double read_loss(const EngineBase& trainer, const World& world) {
  for (const auto& [name, value] : trainer.output_values()) {
    if (name != "loss" && name != "output") continue;
    // The mean of equal numbers is rounded too, by an amount that depends on the rank count.
    const double mean = world.all_reduce(value, ReduceOp::Mean);
    return world.all_reduce(value == world.broadcast(value), ReduceOp::Min) ? value : mean;
  }
  fail("find_learning_rate needs a step whose output is the loss, or holds it under the name 'loss'");
}

}  // namespace

RateSweep detail::sweep_rates(EngineBase& trainer, const RateFinderOptions& options, const std::function<void()>& run) {
  check(options, trainer);
  const World world = trainer.world().value_or(World::alone()).labelled("find_learning_rate");
  const std::function<void()> put_back = remember_run(trainer, world);

  Scheduler scheduler = Scheduler::per_group(schedules_for(*trainer.optimizer(), options));
  scheduler.attach_to(trainer);
  RateSweep sweep;
  int64_t seen_steps = 0;
  // An epoch of unknown length may end in a step of its own, whose loss no output shows.
  trainer.on(Event::IterationStarted, "find_learning_rate", [&] { seen_steps = scheduler.steps(); });
  trainer.on(Event::IterationCompleted, "find_learning_rate", [&] {
    if (scheduler.steps() == seen_steps) return;
    const double loss = read_loss(trainer, world);
    sweep.rates.push_back(trainer.optimizer()->learning_rate(0));
    sweep.losses.push_back(
        sweep.losses.empty() ? loss : options.smoothing * sweep.losses.back() + (1 - options.smoothing) * loss);
    const double lowest = std::ranges::min(sweep.losses);
    sweep.diverged = !std::isfinite(loss) || sweep.losses.back() - lowest > (options.divergence - 1) * std::abs(lowest);
    if (sweep.diverged || scheduler.steps() >= options.steps) trainer.terminate();
  });
  try {
    run();
  } catch (...) {
    try {
      const NarrowScope without_collectives("a sweep that has failed");  // The other ranks may not have thrown.
      put_back();
    } catch (...) {
      log::warning("find_learning_rate could not put everything back: ", message_of());
    }
    throw;
  }
  put_back();
  return sweep;
}

double RateSweep::suggestion() const {
  const auto lowest = static_cast<size_t>(std::ranges::min_element(losses) - losses.begin());
  if (lowest < 2) {
    fail("the loss was lowest at step ", lowest, " of the sweep's ", losses.size(),
         ", so it has no slope to suggest a rate from. Start at a lower rate, or take more steps");
  }
  const auto fall = [&](size_t step) { return losses[step - 1] - losses[step + 1]; };
  size_t steepest = 1;
  for (size_t step = 2; step < lowest; ++step) {
    if (fall(step) > fall(steepest)) steepest = step;
  }
  return rates.at(steepest);
}

}  // namespace lockstep
