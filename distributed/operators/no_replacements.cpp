// In place of the other operators' files, on processors other than x86-64.

#include <ATen/ops/cross_entropy_loss.h>

#include <lockstep/distributed/operators/operators.h>

namespace lockstep::detail {

void choose_operators() {}

at::Tensor mean_cross_entropy(const at::Tensor& logits, const at::Tensor& targets, int64_t ignored) {
  return at::cross_entropy_loss(logits, targets, {}, at::Reduction::Mean, ignored);
}

}  // namespace lockstep::detail
