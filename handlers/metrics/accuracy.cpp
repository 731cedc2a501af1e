#include <lockstep/handlers/metrics/accuracy.h>

#include <ATen/ops/arange.h>

namespace lockstep {

void Accuracy::accumulate(const at::Tensor& predictions, const at::Tensor& targets) {
  const Decisions decisions = decide(predictions, targets);
  at::Tensor right = decisions.right();
  at::Tensor counted = decisions.counted;
  if (decisions.task == Task::Multilabel) {
    right = right.eq(counted).all(1).logical_and(counted.any(1));
    counted = counted.any(1);
  }
  add("right", right.sum());
  add("count", counted.sum());
}

MetricValue Accuracy::finish(const TensorMap& totals) const {
  return mean(totals.at("right"), totals.at("count"));
}

TopKAccuracy::TopKAccuracy(int64_t k, int64_t ignored_target, ClassDim class_dim)
    : Metric("TopKAccuracy"), k_(k), ignored_target_(ignored_target), class_dim_(class_dim) {
  if (k < 1) detail::fail("TopKAccuracy's k must be 1 or more, not ", k);
}

void TopKAccuracy::accumulate(const at::Tensor& given_predictions, const at::Tensor& given_targets) {
  const auto [predictions, targets] = with_classes_second(given_predictions, given_targets, class_dim_);
  if (!detail::are_class_scores(predictions, targets) || predictions.size(1) < k_) {
    fail_on_shapes(detail::concat("scores [N, classes, ...] of ", k_, " or more classes, for targets [N, ...]"),
                   predictions, targets);
  }
  const auto [indices, counted] = labels_of(targets, predictions.size(1), ignored_target_);
  // Counting the classes ahead of the target settles ties in one way on every device, which `topk` does not.
  const at::Tensor scores = predictions.movedim(1, -1);
  const at::Tensor target = indices.unsqueeze(-1);
  const at::Tensor own_score = scores.gather(-1, target);
  const at::Tensor is_earlier = at::arange(scores.size(-1), indices.options()).lt(target);
  const at::Tensor ahead = scores.gt(own_score).logical_or(scores.eq(own_score).logical_and(is_earlier)).sum(-1);
  add("right", ahead.lt(k_).logical_and(scores.eq(scores).all(-1)).logical_and(counted).sum());
  add("count", counted.sum());
}

MetricValue TopKAccuracy::finish(const TensorMap& totals) const {
  return mean(totals.at("right"), totals.at("count"));
}

}  // namespace lockstep
