#pragma once

#include <lockstep/engine/loss.h>
#include <lockstep/handlers/metrics/metric.h>

namespace lockstep {

/// The mean of a loss function over all samples, with each batch counted by its weight. The function gets 16-bit floats
/// as float32.
class Loss final : public Metric {
 public:
  explicit Loss(LossFunction function);

 private:
  void accumulate(const at::Tensor& predictions, const at::Tensor& targets) override;
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const override;

  /// Keeps labels that are out of range from `lockstep::cross_entropy`, where they would crash a GPU's kernel.
  at::Tensor safe_targets(const at::Tensor& predictions, const at::Tensor& targets);

  LossFunction function_;
};

/// The exponential of the mean cross entropy, of logits [N, classes, ...] for targets [N, ...].
class Perplexity final : public Metric {
 public:
  explicit Perplexity(int64_t ignored_target = kIgnoredTarget)
      : Metric("Perplexity"), ignored_target_(ignored_target) {}

 private:
  void accumulate(const at::Tensor& predictions, const at::Tensor& targets) override;
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const override;

  int64_t ignored_target_;
};

}  // namespace lockstep
