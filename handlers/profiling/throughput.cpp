#include <lockstep/handlers/profiling/throughput.h>

#include <lockstep/core/log.h>
#include <lockstep/core/table.h>

namespace lockstep {

using After = EngineHooks::Boundary::After;
using detail::fixed;

Throughput::Throughput(ThroughputOptions options) : options_(options) {
  if (options.warm_up < 0) detail::fail("Throughput's warm_up must be 0 or more, not ", options.warm_up);
  if (options.print_every.value_or(1) < 1) {
    detail::fail("Throughput's print_every must be 1 or more, not ", options.print_every.value_or(1));
  }
}

void Throughput::attach_to(EngineBase& engine) & {
  engine.time_iterations();
  engine.hooks().at_boundary.emplace_back([this](const EngineBase& running, const EngineHooks::Boundary& boundary) {
    read(running.state(), boundary.after);
  });
}

void Throughput::read(const State& state, After after) {
  latest_ = Reading::of(state);
  if (after == After::Start) first_ = warm_ = printed_ = latest_;
  if (latest_.iteration - first_.iteration == options_.warm_up) warm_ = latest_;
  if (!options_.print_every) return;
  if (after == After::Iteration && state.iteration % *options_.print_every == 0) {
    log::info("Iteration ", state.iteration, ": ", Stretch{printed_, latest_}.describe());
    printed_ = latest_;
  }
  if (after == After::Run) {
    log::info("Over ", latest_.iteration - whole().from.iteration, " iterations: ", whole().describe());
  }
}

double Throughput::Stretch::samples_per_second() const {
  const Seconds elapsed = to.times.iterations - from.times.iterations;
  return elapsed > Seconds(0) ? static_cast<double>(to.samples - from.samples) / elapsed.count() : 0;
}

Seconds Throughput::Stretch::mean(Seconds Times::* part) const {
  return (to.times.*part - from.times.*part) /
         static_cast<double>(std::max<int64_t>(to.times.steps - from.times.steps, 1));
}

std::string Throughput::Stretch::describe() const {
  return detail::concat("fetch ", fixed(mean(&Times::fetch).count() * 1000, 3), " ms, step ",
                        fixed(mean(&Times::step).count() * 1000, 3), " ms, ", fixed(samples_per_second(), 0),
                        " samples/s");
}

}  // namespace lockstep
