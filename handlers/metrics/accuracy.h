#pragma once

#include <lockstep/handlers/metrics/classification.h>

namespace lockstep {

/// The share of targets that are predicted rightly. A multilabel sample is right only if all its labels are.
class Accuracy final : public detail::ClassificationMetric {
 public:
  explicit Accuracy(const ClassificationOptions& options = {}) : ClassificationMetric("Accuracy", options) {}

 private:
  void accumulate(const at::Tensor& predictions, const at::Tensor& targets) override;
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const override;
};

/// The share of targets [N, ...] that are among the `k` highest of their scores [N, classes, ...]. Of equal scores, the
/// lower class comes first.
class TopKAccuracy final : public Metric {
 public:
  explicit TopKAccuracy(int64_t k = 5, int64_t ignored_target = kIgnoredTarget, ClassDim class_dim = {});

 private:
  void accumulate(const at::Tensor& given_predictions, const at::Tensor& given_targets) override;
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const override;

  int64_t k_;
  int64_t ignored_target_;
  ClassDim class_dim_;
};

}  // namespace lockstep
