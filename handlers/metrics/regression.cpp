#include <lockstep/handlers/metrics/regression.h>

#include <cmath>

namespace lockstep {

at::Tensor detail::RegressionMetric::errors_of(const at::Tensor& predictions, const at::Tensor& targets) {
  if (!are_alike(predictions, targets) || predictions.dim() == 0)
    fail_on_shapes("predictions and targets of one shape, [N, ...]", predictions, targets);
  add("count", static_cast<double>(predictions.size(0)));
  return predictions.to(at::kDouble).sub(targets.to(at::kDouble).reshape_as(predictions));
}

void detail::SquaredError::accumulate(const at::Tensor& predictions, const at::Tensor& targets) {
  add("sum", errors_of(predictions, targets).square().sum());
}

MetricValue detail::SquaredError::finish(const TensorMap& totals) const {
  const double mean_square = mean(totals.at("sum"), totals.at("count"));
  return takes_root_ ? std::sqrt(mean_square) : mean_square;
}

void MeanAbsoluteError::accumulate(const at::Tensor& predictions, const at::Tensor& targets) {
  add("sum", errors_of(predictions, targets).abs().sum());
}

MetricValue MeanAbsoluteError::finish(const TensorMap& totals) const {
  return mean(totals.at("sum"), totals.at("count"));
}

void R2Score::accumulate(const at::Tensor& predictions, const at::Tensor& targets) {
  if (predictions.dim() > 1 && predictions.numel() != predictions.size(0))
    fail_on_shapes("one prediction and one target for each sample", predictions, targets);
  add("errors", errors_of(predictions, targets).square().sum());
  const at::Tensor values = targets.to(at::kDouble);
  keep_moments("targets", values);
  keep_least("least", values.min());
  keep_greatest("greatest", values.max());
}

MetricValue R2Score::finish(const TensorMap& totals) const {
  const auto total = [&](const char* key) { return totals.at(key).item<double>(); };
  if (total("least") == total("greatest"))
    throw NoSamplesError(detail::concat(name(), " has no value, since all its targets are ", total("least")));
  return 1 - total("errors") / totals.at("targets")[2].item<double>();
}

}  // namespace lockstep
