#pragma once

#include <optional>

#include <lockstep/handlers/metrics/classification.h>

namespace lockstep {

struct ConfusionMatrixOptions {
  /// What adds up to 1: each row, which puts recall on the diagonal; each column, for precision; or the whole.
  enum class Normalize : uint8_t { None, Rows, Columns, All };

  Normalize normalize = Normalize::None;

  // As in ClassificationOptions.
  std::optional<double> threshold;
  int64_t ignored_target = kIgnoredTarget;
  ClassDim class_dim = {};
};

/// How often the class of each row is predicted as that of each column, as float64 [classes, classes]. For multiclass
/// and binary tasks. A score of NaN has no column, and is an error.
class ConfusionMatrix final : public detail::ClassificationMetric {
 public:
  explicit ConfusionMatrix(const ConfusionMatrixOptions& options = {})
      : ClassificationMetric(
            "ConfusionMatrix",
            {.threshold = options.threshold, .ignored_target = options.ignored_target, .class_dim = options.class_dim}),
        normalize_(options.normalize) {}

 private:
  void accumulate(const at::Tensor& predictions, const at::Tensor& targets) override;
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const override;

  ConfusionMatrixOptions::Normalize normalize_;
};

}  // namespace lockstep
