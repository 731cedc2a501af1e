#include <lockstep/handlers/metrics/frequency.h>

#include <lockstep/core/tensor_text.h>

namespace lockstep {

void Frequency::bind_to_engine(EngineBase& engine, const std::string& name) {
  Metric::bind_to_engine(engine, name);
  engine.on(Event::Started | Event::EpochStarted | Event::Interrupt, name, [this] { lap_start_.reset(); });
  engine.on(Event::GetBatchStarted, name, [this](EngineBase& running) {
    if (!lap_start_) lap_start_ = running.now();
  });
  engine.on(Event::IterationCompleted, name, [this](EngineBase& running) {
    const Seconds now = running.now();
    lap_ = now - std::exchange(lap_start_, now).value_or(now);
  });
}

void Frequency::take_batch(const at::Tensor& count, const at::Tensor& targets) {
  if (!engine_world()) detail::fail("Frequency needs an engine's clock, so attach it to one");
  Metric::take_batch(count, targets);
}

void Frequency::end_batch() {
  // Time passes for a rank with no samples too. The ranks' shares add up to their mean.
  add("seconds", lap_.count() / engine_world()->size());
  add("count", 0);
}

void Frequency::accumulate(const at::Tensor& count, const at::Tensor& /*targets*/) {
  if (count.dim() != 0) {
    detail::fail(name(), " needs one number for each batch, but got ", detail::describe(count),
                 ". Attach it with a function that takes the count from the output");
  }
  add("count", count);
}

MetricValue Frequency::finish(const TensorMap& totals) const {
  return mean(totals.at("count"), totals.at("seconds"));
}

}  // namespace lockstep
