#include <lockstep/handlers/metrics/metric.h>

#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>

#include <lockstep/core/tensor_text.h>

namespace lockstep {

using detail::fail;
using detail::quote;

namespace {

void add_to(TensorMap& totals, const std::string& key, const at::Tensor& amount, const std::string& metric) {
  at::Tensor& total = totals[key];
  if (!total.defined()) {
    total = amount.detach().to(at::kDouble, false, true);
  } else if (total.sizes() == amount.sizes()) {
    total = total.to(amount.device()).add(amount.detach());
  } else {
    fail(metric, "'s total ", quote(key), " is ", detail::describe(total), ", and cannot take ",
         detail::describe(amount));
  }
}

}  // namespace

void Metric::update(const at::Tensor& predictions, const at::Tensor& targets) {
  if (!predictions.defined() || predictions.numel() == 0) return;
  const c10::NoGradGuard no_grad;
  accumulate(predictions, targets);
}

void Metric::add(const std::string& total, const at::Tensor& amount) {
  add_to(totals_, total, amount, name_);
}

void Metric::add(const std::string& total, double amount) {
  add(total, at::scalar_tensor(amount, at::kDouble));
}

double Metric::mean(const at::Tensor& sum, const at::Tensor& count) const {
  if (count.item<double>() == 0) fail(name_, " has had no samples that count, so it has no value");
  return sum.item<double>() / count.item<double>();
}

/// The totals travel with their names and shapes, which a rank that has had no samples does not know.
TensorMap Metric::merge(const World& world) const {
  TensorMap merged;
  for (const std::string& bytes :
       world.labelled(name_).all_gather(detail::EncodedSafetensors({.tensors = totals_}).bytes())) {
    for (const auto& [key, total] : detail::decode_safetensors(bytes).tensors) add_to(merged, key, total, name_);
  }
  return merged;
}

MetricValue Metric::value_of(const TensorMap& totals) const {
  if (totals.empty()) fail(name_, " has had no samples, so it has no value");
  return finish(totals);
}

MetricValue Metric::compute(const World& world) const {
  return value_of(merge(world));
}

MetricValue Metric::compute_local() const {
  TensorMap on_host;
  for (const auto& [key, total] : totals_) on_host[key] = total.cpu();
  return value_of(on_host);
}

void Metric::attach_epoch_handlers(EngineBase& engine, const std::string& name) {
  name_ = "the metric " + quote(name);
  world_ = engine.world();
  engine.on(Event::EpochStarted, name, [this] { reset(); });
  engine.on(Event::EpochCompleted | Event::Terminate, name, [this, name](EngineBase& running) {
    if (running.state().iteration_in_epoch == 0) return;
    running.state().metrics[name] = world_ ? compute(*world_) : compute_local();
  });
}

StateDict Metric::state_dict() const {
  return StateDict({.tensors = world_ ? merge(*world_) : totals_});
}

void Metric::load_state_dict(const StateDict& state) {
  totals_ = !world_ || world_->rank() == 0 ? state.contents().tensors : TensorMap();
}

}  // namespace lockstep
