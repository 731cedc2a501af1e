#include <algorithm>

#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/mm_cpu_dispatch.h>

#include <lockstep/kernels/own_product.h>
#include <lockstep/torch_internals/gradient_loan.h>

namespace lockstep::detail {
namespace {

Products chosen_products = Products::LibTorch;

/// With fewer rows or columns it is nearly a product with a vector, for which LibTorch has kernels of their own. And
/// when all sides are long, MKL's copying no longer counts, so only wider vectors than its own are faster.
bool suits_own_loops(const at::Tensor& left, const at::Tensor& right) {
  const int64_t shorter = std::min(left.size(0), right.size(1));
  return chosen_products == Products::Own && can_pack(right) && shorter >= 8 &&
         (std::min(shorter, left.size(1)) < 1024 || simd::loops == simd::avx512_loops());
}

at::Tensor mm_kernel(const at::Tensor& left, const at::Tensor& right) {
  if (!has_host_floats(right) || !can_multiply(left, right)) return at::cpu::mm(left, right);
  at::Tensor result = borrow_for_product(left, right);
  if (suits_own_loops(left, right)) return own_product(simd::loops->multiply, left, right, {}, std::move(result));
  return result.defined() ? at::cpu::mm_out(result, left, right) : at::cpu::mm(left, right);
}

at::Tensor addmm_kernel(const at::Tensor& addend, const at::Tensor& left, const at::Tensor& right,
                        const at::Scalar& beta, const at::Scalar& alpha) {
  if (beta.equal(1) && alpha.equal(1) && has_host_floats(right) && can_multiply(left, right) &&
      suits_own_loops(left, right) && can_add(addend, left, right))
    return own_product(simd::loops->multiply, left, right, addend);
  return at::cpu::addmm(addend, left, right, beta, alpha);
}

}  // namespace

void replace_products(torch::Library& library, Products products) {
  chosen_products = products;
  library.impl("mm", TORCH_FN(mm_kernel));
  if (products == Products::Own) library.impl("addmm", TORCH_FN(addmm_kernel));
}

}  // namespace lockstep::detail
