// In place of the kernels, in a build without them and on processors other than x86-64.

#include <ATen/ops/cross_entropy_loss.h>

#include <lockstep/core/log.h>
#include <lockstep/kernels/choice.h>
#include <lockstep/kernels/kernels.h>

namespace lockstep::detail {

std::string kernels_in_use() {
  return "libtorch";
}

void replace_kernels() {
  if (const KernelChoice choice = chosen_kernels(); choice != KernelChoice::Auto && choice != KernelChoice::LibTorch) {
    log::warning("LOCKSTEP_OPERATORS has no effect, since this Lockstep was built without LOCKSTEP_WITH_KERNELS");
  }
}

at::Tensor mean_cross_entropy(const at::Tensor& logits, const at::Tensor& targets, int64_t ignored) {
  return at::cross_entropy_loss(logits, targets, {}, at::Reduction::Mean, ignored);
}

}  // namespace lockstep::detail
