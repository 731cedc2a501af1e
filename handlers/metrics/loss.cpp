#include <lockstep/handlers/metrics/loss.h>

#include <cmath>

#include <lockstep/core/tensor_text.h>
#include <lockstep/core/widen.h>

namespace lockstep {
namespace {

constexpr const char* kLogitShapes = "logits [N, classes, ...] for targets [N, ...]";

/// A mean of none is NaN, and counts for nothing.
at::Tensor weighted(const at::Tensor& mean, const at::Tensor& weight) {
  return mean.reshape({}).to(at::kDouble).mul(weight).masked_fill(weight.eq(0), 0);
}

}  // namespace

Loss::Loss(LossFunction function) : Metric("Loss"), function_(std::move(function)) {
  if (!function_) detail::fail("Loss needs a loss function");
}

at::Tensor Loss::safe_targets(const at::Tensor& predictions, const at::Tensor& targets) {
  const auto* plain = function_.target<decltype(&cross_entropy)>();
  if (plain == nullptr || *plain != &cross_entropy || (targets.defined() && targets.is_floating_point()))
    return detail::at_least_float32(targets);
  detail::require_clear_classes(predictions, targets, {}, name() + "'s cross_entropy (for options, see CrossEntropy)");
  if (!detail::are_class_scores(predictions, targets)) fail_on_shapes(kLogitShapes, predictions, targets);
  const auto [indices, counted] = labels_of(targets, predictions.size(1));
  return indices.masked_fill(counted.logical_not(), kIgnoredTarget);
}

void Loss::accumulate(const at::Tensor& predictions, const at::Tensor& targets) {
  const WeightedLoss loss = function_(detail::at_least_float32(predictions), safe_targets(predictions, targets));
  if (!loss.mean.defined() || loss.mean.numel() != 1) {
    detail::fail(name(), " needs a function that returns the batch's mean, but it returned ",
                 detail::describe(loss.mean));
  }
  if (!loss.weight && detail::InPacking::is_packed()) {
    detail::fail(name(), " cannot count packed samples by their rows. Its function must return a mean and what it is ",
                 "the mean of, as WeightedLoss(mean, count)");
  }
  const at::Tensor weight =
      loss.weight.value_or(predictions.dim() > 0 ? predictions.size(0) : 1).tensor(loss.mean.device());
  add("sum", weighted(loss.mean, weight));
  add("weight", weight);
}

MetricValue Loss::finish(const TensorMap& totals) const {
  return mean(totals.at("sum"), totals.at("weight"));
}

std::pair<at::Tensor, at::Tensor> OwnLoss::loss_and_weight(const SupervisedOutput& output) {
  if (output.own_loss)
    return {output.own_loss->mean, output.own_loss->weight.value().tensor(output.own_loss->mean.device())};
  if (!output.detail_loss_refusal.empty()) detail::fail(output.detail_loss_refusal);
  if (output.predictions.defined())
    detail::fail("OwnLoss needs a model or a step function that returns a loss. Use Loss");
  return {};
}

void OwnLoss::accumulate(const at::Tensor& loss, const at::Tensor& weight) {
  add("sum", weighted(loss, weight));
  add("weight", weight);
}

MetricValue OwnLoss::finish(const TensorMap& totals) const {
  return mean(totals.at("sum"), totals.at("weight"));
}

void Perplexity::accumulate(const at::Tensor& given_predictions, const at::Tensor& given_targets) {
  const auto [predictions, targets] = with_classes_second(given_predictions, given_targets, class_dim_);
  if (!detail::are_class_scores(predictions, targets) || !predictions.is_floating_point())
    fail_on_shapes(kLogitShapes, predictions, targets);
  const auto [indices, counted] = labels_of(targets, predictions.size(1), ignored_target_);
  // Classes go last, where those of a transposed language model's output already lie.
  const at::Tensor logs = detail::at_least_float32(predictions.movedim(1, -1)).log_softmax(-1);
  add("sum", logs.gather(-1, indices.unsqueeze(-1)).squeeze(-1).masked_fill(counted.logical_not(), 0).sum(at::kDouble));
  add("count", counted.sum());
}

MetricValue Perplexity::finish(const TensorMap& totals) const {
  return std::exp(-mean(totals.at("sum"), totals.at("count")));
}

}  // namespace lockstep
