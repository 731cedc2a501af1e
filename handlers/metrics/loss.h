#pragma once

#include <lockstep/engine/supervised.h>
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

/// The mean of the loss that a supervised engine's model or step function has returned, with each batch counted by its
/// weight.
class OwnLoss final : public Metric {
 public:
  OwnLoss() : Metric("OwnLoss") {}

  template <class AnyBatch>
  void attach_to(Engine<AnyBatch, SupervisedOutput>& engine, const std::string& name,
                 const std::optional<MetricUsage>& usage = {}) & {
    Metric::attach_to(engine, name, loss_and_weight, usage);
  }

 private:
  static std::pair<at::Tensor, at::Tensor> loss_and_weight(const SupervisedOutput& output);
  void accumulate(const at::Tensor& loss, const at::Tensor& weight) override;
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const override;
};

/// The exponential of the mean cross entropy, of logits [N, classes, ...] for targets [N, ...].
class Perplexity final : public Metric {
 public:
  explicit Perplexity(int64_t ignored_target = kIgnoredTarget, ClassDim class_dim = {})
      : Metric("Perplexity"), ignored_target_(ignored_target), class_dim_(class_dim) {}

 private:
  void accumulate(const at::Tensor& given_predictions, const at::Tensor& given_targets) override;
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const override;

  int64_t ignored_target_;
  ClassDim class_dim_;
};

}  // namespace lockstep
