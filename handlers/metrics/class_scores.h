#pragma once

#include <optional>
#include <string>
#include <vector>

#include <lockstep/handlers/metrics/classification.h>

// The metrics of each class's true positives, false positives and false negatives. A quotient of 0 by 0 counts as 0.

namespace lockstep {

struct ClassScoreOptions {
  /// By default a binary task gives the value of class 1. The others give a tensor, or with FBetaScore its mean.
  std::optional<Averaging> average;

  /// A class to leave out of the result, such as the background. Confusing another class with it is still a mistake.
  std::optional<int64_t> without_class;

  // As in ClassificationOptions.
  bool multilabel = false;
  std::optional<double> threshold;
  int64_t ignored_target = kIgnoredTarget;

  /// Leaves a class that was neither a target nor predicted out of a macro mean, where it would count as 0.
  bool skip_absent_classes = false;

  ClassDim class_dim = {};
};

namespace detail {

/// Counts for each class how often it was a target, was predicted, and was both.
class ClassCounts : public ClassificationMetric {
 protected:
  using ClassificationMetric::ClassificationMetric;

  /// The hits as a share of the hits and the mistakes, with these weights for the two kinds of mistake.
  struct Formula {
    double false_positive;
    double false_negative;

    static Formula f_beta(double beta);
    [[nodiscard]] at::Tensor operator()(const at::Tensor& counts) const;
  };

  /// Those three counts as [3, classes], or in a multilabel task summed along `axis` of [positions, labels].
  static at::Tensor count(const Decisions& decisions, int64_t axis = 0);
};

class ClassScore : public ClassCounts {
 protected:
  ClassScore(const std::string& kind, Formula formula, const ClassScoreOptions& options,
             Averaging usual_average = Averaging::None);

 private:
  void accumulate(const at::Tensor& predictions, const at::Tensor& targets) final;
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const final;

  /// Without the column of `without_class`.
  [[nodiscard]] at::Tensor kept_columns(const at::Tensor& table) const;

  Formula formula_;
  ClassScoreOptions options_;
  Averaging usual_average_;
};

}  // namespace detail

/// The share of a class's predictions that are right.
class PrecisionScore final : public detail::ClassScore {
 public:
  explicit PrecisionScore(const ClassScoreOptions& options = {}) : ClassScore("PrecisionScore", {1, 0}, options) {}
};

/// The share of a class's targets that are found.
class RecallScore final : public detail::ClassScore {
 public:
  explicit RecallScore(const ClassScoreOptions& options = {}) : ClassScore("RecallScore", {0, 1}, options) {}
};

/// The harmonic mean of precision and recall, in which recall counts `beta` squared times as much.
class FBetaScore final : public detail::ClassScore {
 public:
  explicit FBetaScore(double beta, const ClassScoreOptions& options = {})
      : ClassScore("FBetaScore", Formula::f_beta(beta), options, Averaging::Macro) {}
};

/// Intersection over union, or the Jaccard index.
class IoU final : public detail::ClassScore {
 public:
  explicit IoU(const ClassScoreOptions& options = {}) : ClassScore("IoU", {1, 1}, options) {}
};

class Dice final : public detail::ClassScore {
 public:
  explicit Dice(const ClassScoreOptions& options = {}) : ClassScore("Dice", Formula::f_beta(1), options) {}
};

/// A table [classes, 4] of each class's precision, recall, F-beta and number of targets.
class ClassificationReport final : public detail::ClassCounts {
 public:
  explicit ClassificationReport(double beta = 1, const ClassificationOptions& options = {})
      : ClassCounts("ClassificationReport", options), f_beta_(Formula::f_beta(beta)) {}

  /// Such a table as lines of text, with its macro and weighted means. Without names, the classes are numbered.
  static std::string format(const MetricValue& report, std::vector<std::string> class_names = {});

 private:
  void accumulate(const at::Tensor& predictions, const at::Tensor& targets) override;
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const override;

  Formula f_beta_;
};

}  // namespace lockstep
