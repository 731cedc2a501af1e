#include <lockstep/kernels/narrow_product.h>

#include <ATen/ops/zeros.h>

#include <lockstep/kernels/own_product.h>
#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep::detail {
namespace {

at::Tensor product_of_widened(const at::Tensor& left, const at::Tensor& right, const at::Tensor& bias) {
  const at::Tensor wide = right.to(left.scalar_type());
  return bias.defined() ? bias.addmm(left, wide) : left.mm(wide);
}

constexpr int64_t kMostWidenedElements = 1 << 20;

/// Widens a few of the lines of `right` at a time, as they lie in memory.
at::Tensor product_in_blocks(const at::Tensor& left, const at::Tensor& right, const at::Tensor& bias) {
  const at::Tensor result = at::zeros({left.size(0), right.size(1)}, left.options());
  const int64_t axis = right.stride(1) == 1 ? 0 : 1;
  const int64_t lines = std::max<int64_t>(1, kMostWidenedElements / right.size(1 - axis));
  for (int64_t first = 0; first < right.size(axis); first += lines) {
    const at::Tensor wide = right.slice(axis, first, first + lines).to(at::kFloat);
    if (axis == 0) {
      result.addmm_(left.slice(1, first, first + lines), wide);
    } else {
      result.slice(1, first, first + lines).addmm_(left, wide);
    }
  }
  return bias.defined() ? result.add_(bias) : result;
}

}  // namespace

at::Tensor narrow_product(const at::Tensor& left, const at::Tensor& right, const at::Tensor& bias) {
  const bool is_bfloat16 = right.scalar_type() == at::kBFloat16;
  if (!(is_bfloat16 || right.scalar_type() == at::kHalf) || right.is_neg() || !has_plain_floats(left) ||
      !can_multiply(left, right))
    return product_of_widened(left, right, bias);
  HeldStorages held;
  for (const at::Tensor& tensor : {left, right, bias}) held.add(tensor);
  // Our loops are used on every processor that has them, since MKL would need a pass of its own for the widening.
  if (simd::loops != nullptr && can_pack(right) &&
      (!bias.defined() || (has_plain_floats(bias) && can_add(bias, left, right)))) {
    return is_bfloat16 ? own_product(simd::loops->multiply_bfloat16, left, right, bias)
                       : own_product(simd::loops->multiply_float16, left, right, bias);
  }
  return (right.numel() > kMostWidenedElements ? product_in_blocks : product_of_widened)(left, right, bias);
}

}  // namespace lockstep::detail
