#include <lockstep/engine/loss.h>

#include <algorithm>

#include <ATen/TensorOperators.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/mse_loss.h>
#include <c10/core/InferenceMode.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/core/widen.h>
#include <lockstep/kernels/kernels.h>
#include <lockstep/kernels/linear_cross_entropy.h>
#include <lockstep/torch_internals/host_copy.h>

namespace lockstep {
namespace {

int64_t position_count(const at::Tensor& logits) {
  return logits.numel() / logits.size(logits.dim() > 1 ? 1 : 0);
}

}  // namespace

WeightedLoss cross_entropy(const at::Tensor& logits, const at::Tensor& targets) {
  detail::require_clear_classes(logits, targets, {}, "cross_entropy (for options, see CrossEntropy)");
  at::Tensor mean = detail::mean_cross_entropy(logits, targets, kIgnoredTarget);
  if (targets.is_floating_point()) return {std::move(mean), position_count(logits)};
  return {std::move(mean), targets.ne(kIgnoredTarget).sum()};
}

WeightedLoss linear_cross_entropy(const at::Tensor& features, const at::Tensor& weight, const at::Tensor& bias,
                                  const at::Tensor& targets) {
  using detail::describe;
  if (features.dim() == 0 || weight.dim() != 2 || weight.size(1) != features.size(-1)) {
    detail::fail("linear_cross_entropy needs features [..., width] and a weight [classes, width], but got ",
                 describe(features), " and ", describe(weight));
  }
  if (bias.defined() && !bias.sizes().equals({weight.size(0)}))
    detail::fail("linear_cross_entropy needs a bias for each of ", weight.size(0), " classes, but got ",
                 describe(bias));
  if (targets.scalar_type() != at::kLong || targets.sizes() != features.sizes().slice(0, features.dim() - 1)) {
    detail::fail("linear_cross_entropy needs an int64 target for each position of the features ", describe(features),
                 ", but got ", describe(targets));
  }
  const at::Tensor on_host = detail::host_copy_of(targets);
  at::Tensor mean = detail::mean_linear_cross_entropy(features.reshape({targets.numel(), weight.size(1)}),
                                                      {weight, bias}, targets.flatten(),
                                                      on_host.defined() ? on_host.flatten() : on_host, kIgnoredTarget);
  return {std::move(mean), targets.ne(kIgnoredTarget).sum()};
}

CrossEntropy::CrossEntropy(CrossEntropyOptions options) : options_(std::move(options)) {
  const double smoothing = options_.label_smoothing;
  if (!(smoothing >= 0 && smoothing <= 1)) detail::fail("label_smoothing must be from 0 to 1, not ", smoothing);
  at::Tensor& weights = options_.class_weights;
  if (!weights.defined()) return;
  weights = weights.detach().cpu().to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
  if (weights.dim() != 1 || !weights.isfinite().logical_and(weights.ge(0)).all().item<bool>()) {
    detail::fail("class_weights needs one finite number of at least 0 for each class, in one dimension");
  }
  if (smoothing > 0 && weights.eq(0).any().item<bool>()) {
    detail::fail(
        "label_smoothing does not go with a class weight of 0, since a rank with only such targets would have a loss "
        "and no weight. Make that class the ignored_target");
  }
}

WeightedLoss CrossEntropy::operator()(const at::Tensor& logits, const at::Tensor& targets) const {
  const std::string user = "CrossEntropy";
  detail::require_clear_classes(logits, targets, options_.class_dim, user);
  const at::Tensor scores = detail::with_classes_second(logits, options_.class_dim, user);
  if (targets.is_floating_point())
    return of_classes_second(scores, detail::with_classes_second(targets, options_.class_dim, user));
  // A tagger's positions are rows already, which spares LibTorch a transposed copy.
  if (options_.class_dim == -1 && logits.dim() > 2 && logits.sizes().slice(0, logits.dim() - 1) == targets.sizes())
    return of_classes_second(logits.flatten(0, -2), targets.flatten());
  return of_classes_second(scores, targets);
}

WeightedLoss CrossEntropy::of_classes_second(const at::Tensor& logits, const at::Tensor& targets) const {
  // A sum of class weights is too coarse in 16 bits.
  const at::Tensor scores = detail::at_least_float32(logits);
  at::Tensor& weights = weights_beside_logits_;
  if (options_.class_weights.defined() &&
      (!weights.defined() || weights.device() != scores.device() || weights.dtype() != scores.dtype())) {
    const c10::InferenceMode also_for_training(false);
    weights = options_.class_weights.to(scores.options());
  }
  const at::Tensor sum = at::cross_entropy_loss(scores, targets, weights, at::Reduction::Sum, options_.ignored_target,
                                                options_.label_smoothing);
  if (targets.is_floating_point()) return {sum / std::max<int64_t>(position_count(logits), 1), position_count(logits)};
  const at::Tensor is_ignored = targets.eq(options_.ignored_target).flatten();
  const at::Tensor total = weights.defined()
                               ? weights.index_select(0, targets.to(at::kLong).flatten().masked_fill(is_ignored, 0))
                                     .masked_fill(is_ignored, 0)
                                     .sum(at::kDouble)
                               : is_ignored.logical_not().sum();
  // A model that holds collectives needs a finite gradient at a weight of 0 too.
  return {sum / total.masked_fill(total.eq(0), 1).to(sum.scalar_type()), total};
}

WeightedLoss mean_squared_error(const at::Tensor& predictions, const at::Tensor& targets) {
  if (predictions.sizes() != targets.sizes()) {
    detail::fail("mean_squared_error needs equal shapes, but got ", detail::describe(predictions), " and ",
                 detail::describe(targets));
  }
  return {at::mse_loss(predictions, targets), targets.numel()};
}

}  // namespace lockstep
