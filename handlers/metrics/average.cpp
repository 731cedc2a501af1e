#include <lockstep/handlers/metrics/average.h>

#include <lockstep/handlers/metrics/gather.h>

namespace lockstep {

void Average::accumulate(const at::Tensor& values, const at::Tensor& /*targets*/) {
  const at::Tensor rows = values.dim() == 0 ? values.unsqueeze(0) : values;
  add("sum", rows.sum(0, /*keepdim=*/false, at::kDouble));
  add("count", static_cast<double>(rows.size(0)));
}

MetricValue Average::finish(const TensorMap& totals) const {
  return totals.at("sum").div(totals.at("count"));
}

RunningAverage::RunningAverage(double alpha, std::unique_ptr<Metric> source)
    : MetricBase("RunningAverage"), alpha_(alpha), source_(std::move(source)) {
  if (!(alpha >= 0 && alpha <= 1)) detail::fail("RunningAverage's alpha must be from 0 to 1, not ", alpha);
  source_->reset();
}

void RunningAverage::reset() {
  source_->reset();
  combined_.reset();
  pending_.clear();
}

void RunningAverage::take_batch(const at::Tensor& predictions, const at::Tensor& targets) {
  source_->update(predictions, targets);
}

void RunningAverage::end_batch() {
  pending_.push_back(std::exchange(source_->totals_, {}));
}

void RunningAverage::bind_to_engine(EngineBase& engine, const std::string& name) {
  MetricBase::bind_to_engine(engine, name);
  bind_part_to_engine(*source_, engine, name);
}

at::Tensor RunningAverage::advance(const std::optional<World>& world) const {
  StateDict own;
  own.set("batches", pending_.size());
  for (size_t batch = 0; batch < pending_.size(); ++batch)
    own.set(std::to_string(batch), StateDict({.tensors = pending_[batch].saved()}));
  std::vector<StateDict> ranks;
  for (TensorMap& tensors : world ? detail::gather_tensors(world->labelled(name()), own.contents().tensors)
                                  : std::vector{own.contents().tensors}) {
    const auto batches = ranks.emplace_back(Safetensors{.tensors = std::move(tensors)}).get<size_t>("batches");
    if (const auto first = ranks.front().get<size_t>("batches"); batches != first) {
      detail::fail(name(), " has had ", batches, " updates on rank ", ranks.size() - 1, ", but ", first,
                   " on rank 0. Update it on every rank, with undefined tensors where there are no samples");
    }
  }

  at::Tensor average = combined_;
  for (size_t batch = 0; batch < pending_.size(); ++batch) {
    std::vector<TensorMap> totals;
    totals.reserve(ranks.size());
    for (const StateDict& rank : ranks) totals.push_back(rank.get<StateDict>(std::to_string(batch)).contents().tensors);
    try {
      const at::Tensor value = source_->value_of(totals).tensor().to(at::kDouble);
      average = average.defined() ? average.mul(alpha_).add(value, 1 - alpha_) : value;
    } catch (const NoSamplesError&) {
      continue;
    }
  }
  if (world && world->size() == engine_world().value_or(*world).size()) {
    combined_ = average;
    pending_.clear();
  }
  return average;
}

MetricValue RunningAverage::checked(const at::Tensor& average) const {
  if (!average.defined()) throw NoSamplesError(name() + " has had no samples, so it has no value");
  return average.clone();
}

MetricValue RunningAverage::compute(const World& world) const {
  return checked(advance(world));
}

MetricValue RunningAverage::compute_local() const {
  return checked(advance(std::nullopt));
}

StateDict RunningAverage::state_dict() const {
  StateDict state;
  if (const at::Tensor average = advance(engine_world()); average.defined()) state.set("average", average);
  return state;
}

void RunningAverage::load_state_dict(const StateDict& state) {
  reset();
  if (state.contains("average")) combined_ = state.get<at::Tensor>("average").clone();
}

}  // namespace lockstep
