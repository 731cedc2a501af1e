#include <lockstep/engine/loss.h>

#include <ATen/ops/mse_loss.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/distributed/operators/operators.h>

namespace lockstep {

WeightedLoss cross_entropy(const at::Tensor& logits, const at::Tensor& targets) {
  at::Tensor mean = detail::mean_cross_entropy(logits, targets, kIgnoredTarget);
  if (targets.is_floating_point()) return {std::move(mean), logits.numel() / logits.size(logits.dim() > 1 ? 1 : 0)};
  return {std::move(mean), targets.ne(kIgnoredTarget).sum()};
}

WeightedLoss mean_squared_error(const at::Tensor& predictions, const at::Tensor& targets) {
  if (predictions.sizes() != targets.sizes()) {
    detail::fail("mean_squared_error needs equal shapes, but got ", detail::describe(predictions), " and ",
                 detail::describe(targets));
  }
  return {at::mse_loss(predictions, targets), targets.numel()};
}

}  // namespace lockstep
