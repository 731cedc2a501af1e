#include <lockstep/handlers/metrics/classification.h>

namespace lockstep::detail {

ClassificationMetric::Decisions ClassificationMetric::decide(const at::Tensor& given_predictions,
                                                             const at::Tensor& given_targets) {
  const auto [predictions, targets] = with_classes_second(given_predictions, given_targets, options_.class_dim);
  if (!options_.multilabel && !options_.threshold && are_class_scores(predictions, targets) &&
      predictions.size(1) > 1) {
    const auto [indices, counted] = labels_of(targets.flatten(), predictions.size(1), options_.ignored_target);
    const auto [best_score, best_class] = predictions.max(1);
    return {Task::Multiclass, predictions.size(1),
            indices,          best_class.flatten(),
            counted,          best_score.eq(best_score).flatten().logical_and(counted)};
  }
  if (options_.multilabel && (!targets.defined() || predictions.dim() < 2 || predictions.sizes() != targets.sizes()))
    fail_on_shapes("multilabel predictions and targets of one shape, [N, labels, ...]", predictions, targets);
  if (!are_alike(predictions, targets)) {
    fail_on_shapes(options_.threshold ? "one score for each target, since it has a threshold"
                                      : "predictions [N, classes, ...] for targets [N, ...], or binary ones [N]",
                   predictions, targets);
  }

  const auto arrange = [&](const at::Tensor& tensor) {
    return options_.multilabel ? tensor.movedim(1, -1).reshape({-1, tensor.size(1)}) : tensor.flatten();
  };
  const auto [indices, counted] = labels_of(arrange(targets), 2, options_.ignored_target);
  const at::Tensor scores = arrange(predictions).to(at::kDouble);
  const at::Tensor guesses = scores.gt(options_.threshold.value_or(0)).to(at::kLong);
  if (!options_.threshold) {
    require(guesses.eq(scores).logical_or(counted.logical_not()), scores,
            "binary predictions that are 0 or 1 (or the option 'threshold', for scores)");
  }
  return {options_.multilabel ? Task::Multilabel : Task::Binary,
          2,
          indices,
          guesses,
          counted,
          scores.eq(scores).logical_and(counted)};
}

}  // namespace lockstep::detail
