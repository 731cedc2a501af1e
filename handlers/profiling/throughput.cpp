#include <lockstep/handlers/profiling/throughput.h>

namespace lockstep {

void Throughput::attach_to(EngineBase& engine) & {
  if (options_.warm_up < 0) detail::fail("Throughput's warm_up must be 0 or more, not ", options_.warm_up);
  engine.time_iterations();
  engine.on(Event::Started, "Throughput",
            [this](const EngineBase& running) { first_ = warm_ = latest_ = Reading::of(running.state()); });
  engine.detail_hooks().at_boundary.emplace_back(
      [this](const EngineBase& running, const detail::Boundary& /*boundary*/) {
        latest_ = Reading::of(running.state());
        if (latest_.iteration - first_.iteration == options_.warm_up) warm_ = latest_;
      });
}

double Throughput::samples_per_second() const {
  const Reading& since = latest_.iteration > warm_.iteration ? warm_ : first_;
  const Seconds elapsed = latest_.time - since.time;
  return elapsed > Seconds(0) ? static_cast<double>(latest_.samples - since.samples) / elapsed.count() : 0;
}

}  // namespace lockstep
