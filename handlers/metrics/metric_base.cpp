#include <lockstep/handlers/metrics/metric_base.h>

#include <c10/core/GradMode.h>

namespace lockstep {

MetricUsage MetricUsage::per_batch(int64_t batches) {
  return {.reset = Event::IterationStarted.when(
              [batches](const State& /*state*/, int64_t iteration) { return (iteration - 1) % batches == 0; }),
          .publish = Event::IterationCompleted.every(batches)};
}

MetricUsage MetricUsage::running(const Triggers& publish) {
  return {.reset = Event::Started, .publish = publish};
}

void MetricBase::update(const at::Tensor& predictions, const at::Tensor& targets) {
  const c10::NoGradGuard no_grad;
  take_batch(predictions, targets);
  if (detail::InPiece::current() == nullptr) end_batch();
}

void MetricBase::bind_to_engine(EngineBase& engine, const std::string& name) {
  if (world_) detail::fail(name_, " is already attached. Attach a new one as ", quote(name));
  name_ = "the metric " + quote(name);
  world_ = engine.world() ? *engine.world() : World::alone();
}

void MetricBase::attach_handlers(EngineBase& engine, const std::string& name, const MetricUsage& usage,
                                 TakeOutput take) {
  engine.detail_division()->check_metric(name);
  bind_to_engine(engine, name);
  engine.on(Event::Started, name, [this](EngineBase& running) {
    if (!running.state().resumed) reset();
  });
  engine.on(usage.update, name, std::move(take));
  for (const Trigger& trigger : (usage.publish | Event::Terminate).detail_alternatives) {
    engine.on(trigger, name,
              [this, name, event = trigger.event()](EngineBase& running) { publish(running.state(), name, event); });
  }
  for (const Trigger& trigger : usage.reset.detail_alternatives) {
    // A resumed run fires Started too.
    if (trigger.event() != Event::Started) engine.on(trigger, name, [this] { reset(); });
  }
}

void MetricBase::publish(State& state, const std::string& name, const Event& event) const {
  if (state.iteration_in_epoch == 0) return;
  try {
    state.metrics[name] = compute(*world_);
  } catch (const NoSamplesError&) {
    // A batch may well have no samples that count, and a run may be cut short before any.
    if (event.counter() == Event::Counter::Epoch) throw;
    if (event != Event::Terminate) state.metrics.erase(name);
  }
}

}  // namespace lockstep
