#pragma once

#include <lockstep/engine/loss.h>
#include <lockstep/handlers/metrics/metric.h>

namespace lockstep {

/// The mean of a loss function over all samples, with each batch counted by its weight.
class Loss final : public Metric {
 public:
  explicit Loss(LossFunction function) : Metric("Loss"), function_(std::move(function)) {}

 private:
  void accumulate(const at::Tensor& predictions, const at::Tensor& targets) override;
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const override;

  LossFunction function_;
};

}  // namespace lockstep
