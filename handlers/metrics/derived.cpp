#include <lockstep/handlers/metrics/derived.h>

namespace lockstep {

void DerivedMetric::reset() {
  for (const auto& part : parts_) part->reset();
}

void DerivedMetric::take_batch(const at::Tensor& predictions, const at::Tensor& targets) {
  for (const auto& part : parts_) part->update(predictions, targets);
}

void DerivedMetric::bind_to_engine(EngineBase& engine, const std::string& name) {
  MetricBase::bind_to_engine(engine, name);
  for (const auto& part : parts_) bind_part_to_engine(*part, engine, name);
}

MetricValue DerivedMetric::apply(const std::function<MetricValue(const MetricBase&)>& read) const {
  std::vector<MetricValue> values;
  values.reserve(parts_.size());
  for (const auto& part : parts_) values.push_back(read(*part));
  return function_(values);
}

MetricValue DerivedMetric::compute(const World& world) const {
  return apply([&](const MetricBase& part) { return part.compute(world); });
}

MetricValue DerivedMetric::compute_local() const {
  return apply(&MetricBase::compute_local);
}

StateDict DerivedMetric::state_dict() const {
  StateDict state;
  for (size_t index = 0; index < parts_.size(); ++index) state.set(std::to_string(index), parts_[index]->state_dict());
  return state;
}

void DerivedMetric::load_state_dict(const StateDict& state) {
  for (size_t index = 0; index < parts_.size(); ++index)
    parts_[index]->load_state_dict(state.get<StateDict>(std::to_string(index)));
}

}  // namespace lockstep
