#pragma once

#include <lockstep/handlers/metrics/metric.h>

namespace lockstep {

/// The share of targets that are predicted rightly. Targets equal to `kIgnoredTarget` do not count.
///
/// Predictions are scores of shape [N, classes, ...] for targets of shape [N, ...], or else 0s and 1s of the same shape
/// as binary targets. A score of NaN is never right. A label out of range is an error when the value is read.
class Accuracy final : public Metric {
 public:
  Accuracy() : Metric("Accuracy") {}

 private:
  void accumulate(const at::Tensor& predictions, const at::Tensor& targets) override;
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const override;
};

}  // namespace lockstep
