#pragma once

#include <optional>
#include <string>
#include <utility>

#include <lockstep/handlers/metrics/metric.h>

namespace lockstep {

/// How a classification metric reads a batch. There are three kinds of task:
///
///   multiclass   scores [N, classes, ...] for targets [N, ...]. The first highest score is the prediction
///   binary       0s and 1s in the targets' shape, or as [N, 1, ...]
///   multilabel   0s and 1s [N, labels, ...], for targets of the same shape
///
/// A score of NaN predicts no class, and so is never right.
struct ClassificationOptions {
  bool multilabel = false;

  /// Makes binary and multilabel predictions scores, which mean 1 above this: 0 for logits, 0.5 for probabilities.
  std::optional<double> threshold;

  int64_t ignored_target = kIgnoredTarget;

  /// Where the classes or labels are, if not along dimension 1.
  ClassDim class_dim = {};
};

/// How the values of the classes become one.
enum class Averaging : uint8_t {
  None,      ///< They do not: the result is a tensor.
  Macro,     ///< Their mean.
  Weighted,  ///< Their mean, weighted by how often each class is a target.
  Micro,     ///< The value of all classes' counts together.
  Samples,   ///< The mean of each sample's value over its labels. For multilabel tasks.
};

namespace detail {

/// A metric of predicted classes.
class ClassificationMetric : public Metric {
 protected:
  enum class Task : uint8_t { Multiclass, Binary, Multilabel };

  /// The tensors are [positions], or [positions, labels] in a multilabel task.
  struct Decisions {
    Task task;
    int64_t classes;  ///< 2, unless the task is multiclass.
    at::Tensor targets;
    at::Tensor guesses;
    at::Tensor counted;  ///< False where the target is ignored.
    at::Tensor decided;  ///< False there too, and where the score is NaN.

    [[nodiscard]] at::Tensor right() const { return guesses.eq(targets).logical_and(decided); }
  };

  ClassificationMetric(std::string kind, const ClassificationOptions& options)
      : Metric(std::move(kind)), options_(options) {}

  Decisions decide(const at::Tensor& given_predictions, const at::Tensor& given_targets);

 private:
  ClassificationOptions options_;
};

}  // namespace detail
}  // namespace lockstep
