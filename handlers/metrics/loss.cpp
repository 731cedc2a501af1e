#include <lockstep/handlers/metrics/loss.h>

#include <lockstep/core/tensor_text.h>

namespace lockstep {

void Loss::accumulate(const at::Tensor& predictions, const at::Tensor& targets) {
  const WeightedLoss loss = function_(predictions, targets);
  if (!loss.mean.defined() || loss.mean.numel() != 1) {
    detail::fail(name(), " needs a function that returns the batch's mean, but it returned ",
                 detail::describe(loss.mean));
  }
  const double weight = loss.weight.value_or(predictions.dim() > 0 ? predictions.size(0) : 1).value();
  if (weight == 0) return;  // The mean of nothing is NaN.
  add("sum", loss.mean.reshape({}).to(at::kDouble).mul(weight));
  add("weight", weight);
}

MetricValue Loss::finish(const TensorMap& totals) const {
  return mean(totals.at("sum"), totals.at("weight"));
}

}  // namespace lockstep
