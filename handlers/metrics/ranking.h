#pragma once

#include <string>
#include <vector>

#include <lockstep/handlers/metrics/classification.h>

// The metrics of how well scores put targets of 1 before those of 0. Scores and targets have one shape: [N] or
// [N, 1, ...] for a binary task, and [N, labels, ...] for several. They are exact, so they keep every score until they
// are reset, and each rank holds all of them while the value is read.

namespace lockstep {

struct RankingOptions {
  /// Any but `Samples`.
  Averaging average = Averaging::Macro;

  int64_t ignored_target = kIgnoredTarget;

  /// Where the labels are, if not along dimension 1.
  ClassDim class_dim = {};
};

namespace detail {

class RankingMetric : public Metric {
 protected:
  /// The targets whose scores reach a threshold.
  struct Reached {
    double positives = 0;
    double negatives = 0;
  };

  RankingMetric(const std::string& kind, const RankingOptions& options);

  /// `curve` starts above every score, and has a point for each distinct one. NaN means that there is no such area.
  [[nodiscard]] virtual double area(const std::vector<Reached>& curve) const = 0;

 private:
  void accumulate(const at::Tensor& given_predictions, const at::Tensor& given_targets) final;
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const final;
  static std::vector<Reached> trace_curve(const at::Tensor& scores, const at::Tensor& targets);

  RankingOptions options_;
};

}  // namespace detail

/// The area under the ROC curve. Each label needs targets of both 0 and 1.
class RocAuc final : public detail::RankingMetric {
 public:
  explicit RocAuc(const RankingOptions& options = {}) : RankingMetric("RocAuc", options) {}

 private:
  [[nodiscard]] double area(const std::vector<Reached>& curve) const override;
};

/// The precision at each threshold, weighted by the recall gained there. Each label needs a target of 1.
class AveragePrecision final : public detail::RankingMetric {
 public:
  explicit AveragePrecision(const RankingOptions& options = {}) : RankingMetric("AveragePrecision", options) {}

 private:
  [[nodiscard]] double area(const std::vector<Reached>& curve) const override;
};

}  // namespace lockstep
