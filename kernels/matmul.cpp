#include <algorithm>
#include <optional>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm_cpu_dispatch.h>

#include <lockstep/kernels/replacements.h>
#include <lockstep/torch_internals/gradient_loan.h>
#include <lockstep/torch_internals/onednn_linear.h>

namespace lockstep::detail {
namespace {

Products chosen_products = Products::LibTorch;

bool can_multiply(const at::Tensor& left, const at::Tensor& right) {
  return has_host_floats(left) && has_host_floats(right) && left.dim() == 2 && right.dim() == 2 &&
         left.size(1) == right.size(0);
}

double multiplications(const at::Tensor& left, const at::Tensor& right) {
  return static_cast<double>(left.numel()) * static_cast<double>(right.size(1));
}

/// Smaller products do not repay oneDNN's fixed cost of about 10 microseconds.
bool suits_onednn(const at::Tensor& left, const at::Tensor& right) {
  return left.is_non_overlapping_and_dense() && right.is_non_overlapping_and_dense() &&
         std::min({left.size(0), left.size(1), right.size(1)}) >= 16 && multiplications(left, right) >= (1 << 20) &&
         at::globalContext().userEnabledMkldnn();
}

/// With fewer rows or columns it is nearly a product with a vector, for which LibTorch has kernels of their own. And
/// when all sides are long, MKL's copying no longer counts.
bool suits_own_loops(const at::Tensor& left, const at::Tensor& right) {
  const int64_t shorter = std::min(left.size(0), right.size(1));
  return shorter >= 8 && std::min(shorter, left.size(1)) < 1024 && (right.stride(0) == 1 || right.stride(1) == 1);
}

Products products_for(const at::Tensor& left, const at::Tensor& right) {
  const bool suits = chosen_products == Products::OneDnn ? suits_onednn(left, right) : suits_own_loops(left, right);
  return suits ? chosen_products : Products::LibTorch;
}

at::Tensor multiply_with_onednn(const at::Tensor& left, const at::Tensor& right,
                                const std::optional<at::Tensor>& bias) {
  ++replaced_calls;
  return onednn_linear(left, right, bias);
}

/// Gives each thread a part of the result that is as nearly square as can be, so that it reads the least.
void multiply_in_parallel(const simd::Product& product, int64_t threads) {
  if (threads <= 1) return simd::loops->multiply(product);
  const int64_t panels = (product.columns - 1) / simd::kPartColumns + 1;
  const auto reads = [&](int64_t bands) { return product.rows * bands / threads + product.columns / bands; };
  int64_t bands = 1;
  for (int64_t other = 2; other <= std::min(threads, panels); ++other) {
    if (threads % other == 0 && reads(other) <= reads(bands)) bands = other;
  }
  const auto row = [&](int64_t strip) { return product.rows * strip * bands / threads; };
  const auto column = [&](int64_t band) {
    return std::min(product.columns, panels * band / bands * simd::kPartColumns);
  };
  at::parallel_for(0, threads, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const auto [strip, band] = std::div(part, bands);
      simd::loops->multiply(
          product.part(row(strip), row(strip + 1) - row(strip), column(band), column(band + 1) - column(band)));
    }
  });
}

/// `result` is contiguous, or undefined for a new one.
at::Tensor multiply_with_own_loops(const at::Tensor& left, const at::Tensor& right, const float* bias,
                                   at::Tensor result) {
  if (!result.defined()) result = at::empty({left.size(0), right.size(1)}, left.options());
  const auto matrix = [](const at::Tensor& tensor) {
    return simd::Matrix{tensor.const_data_ptr<float>(), tensor.stride(0), tensor.stride(1)};
  };
  constexpr double kLeastForAThread = 1 << 18;
  const double threads = std::min<double>(at::get_num_threads(), multiplications(left, right) / kLeastForAThread);
  multiply_in_parallel({left.size(0), right.size(1), left.size(1), matrix(left), matrix(right),
                        result.mutable_data_ptr<float>(), right.size(1), bias},
                       at::in_parallel_region() ? 1 : static_cast<int64_t>(threads));
  ++replaced_calls;
  return result;
}

at::Tensor mm_kernel(const at::Tensor& left, const at::Tensor& right) {
  if (!can_multiply(left, right)) return at::cpu::mm(left, right);
  const Products products = products_for(left, right);
  if (products == Products::OneDnn) return multiply_with_onednn(left, right, std::nullopt);
  at::Tensor result = borrow_for_product(left, right);
  if (products == Products::Own) return multiply_with_own_loops(left, right, nullptr, std::move(result));
  return result.defined() ? at::cpu::mm_out(result, left, right) : at::cpu::mm(left, right);
}

at::Tensor addmm_kernel(const at::Tensor& addend, const at::Tensor& left, const at::Tensor& right,
                        const at::Scalar& beta, const at::Scalar& alpha) {
  const bool is_linear = can_multiply(left, right) && beta.equal(1) && alpha.equal(1) && has_host_floats(addend) &&
                         addend.dim() == 1 && addend.size(0) == right.size(1) && addend.is_contiguous();
  const Products products = is_linear ? products_for(left, right) : Products::LibTorch;
  if (products == Products::OneDnn) return multiply_with_onednn(left, right, addend);
  if (products == Products::Own) return multiply_with_own_loops(left, right, addend.const_data_ptr<float>(), {});
  return at::cpu::addmm(addend, left, right, beta, alpha);
}

}  // namespace

void replace_products(torch::Library& library, Products products) {
  chosen_products = products;
  library.impl("mm", TORCH_FN(mm_kernel));
  if (products != Products::LibTorch) library.impl("addmm", TORCH_FN(addmm_kernel));
}

}  // namespace lockstep::detail
