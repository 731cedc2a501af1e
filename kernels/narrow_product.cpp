#include <lockstep/kernels/narrow_product.h>

namespace lockstep::detail {

at::Tensor narrow_product(const at::Tensor& left, const at::Tensor& right, const at::Tensor& bias) {
  const at::Tensor wide = right.to(left.scalar_type());
  return bias.defined() ? bias.addmm(left, wide) : left.mm(wide);
}

}  // namespace lockstep::detail
