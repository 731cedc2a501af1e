#pragma once

#include <string>
#include <utility>

#include <lockstep/handlers/metrics/metric.h>

// Predictions and targets have one shape, or are [N, 1] and [N]. Nothing is broadcast. As in Ignite, the errors are
// summed over a sample's elements, and averaged over the samples.

namespace lockstep {

namespace detail {

class RegressionMetric : public Metric {
 protected:
  explicit RegressionMetric(std::string kind) : Metric(std::move(kind)) {}

  /// Counts the samples as the total "count", and returns the errors in float64.
  at::Tensor errors_of(const at::Tensor& predictions, const at::Tensor& targets);
};

class SquaredError : public RegressionMetric {
 protected:
  SquaredError(std::string kind, bool takes_root) : RegressionMetric(std::move(kind)), takes_root_(takes_root) {}

 private:
  void accumulate(const at::Tensor& predictions, const at::Tensor& targets) final;
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const final;

  bool takes_root_;
};

}  // namespace detail

class MeanAbsoluteError final : public detail::RegressionMetric {
 public:
  MeanAbsoluteError() : RegressionMetric("MeanAbsoluteError") {}

 private:
  void accumulate(const at::Tensor& predictions, const at::Tensor& targets) override;
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const override;
};

class MeanSquaredError final : public detail::SquaredError {
 public:
  MeanSquaredError() : SquaredError("MeanSquaredError", false) {}
};

class RootMeanSquaredError final : public detail::SquaredError {
 public:
  RootMeanSquaredError() : SquaredError("RootMeanSquaredError", true) {}
};

/// The coefficient of determination, for one target in each sample. The targets must not all be equal.
class R2Score final : public detail::RegressionMetric {
 public:
  R2Score() : RegressionMetric("R2Score") {}

 private:
  void accumulate(const at::Tensor& predictions, const at::Tensor& targets) override;
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const override;
};

}  // namespace lockstep
