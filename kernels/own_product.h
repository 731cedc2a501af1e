#pragma once

// Products of tensors with `simd::loops`, on as many threads as repay it.

#include <algorithm>
#include <cstdlib>

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <lockstep/kernels/replacements.h>

namespace lockstep::detail {

/// Whether these are matrices in host memory that fit each other, and `left` is float32.
inline bool can_multiply(const at::Tensor& left, const at::Tensor& right) {
  return has_host_floats(left) && left.dim() == 2 && right.is_cpu() && right.layout() == at::kStrided &&
         right.dim() == 2 && right.numel() > 0 && left.size(1) == right.size(0);
}

/// Whether the loops can read it as their right matrix.
inline bool can_pack(const at::Tensor& right) {
  return right.stride(0) == 1 || right.stride(1) == 1;
}

/// Whether they can add this to the product: one row for all, or a matrix that lies by rows.
inline bool can_add(const at::Tensor& addend, const at::Tensor& left, const at::Tensor& right) {
  return has_host_floats(addend) &&
         (addend.sizes().equals({right.size(1)}) || addend.sizes().equals({left.size(0), right.size(1)})) &&
         addend.stride(-1) == 1;
}

/// Gives each thread a part of the result that is as nearly square as can be, so that it reads the least.
template <class Product>
void multiply_in_parallel(void (*multiply)(const Product&), const Product& product, int64_t threads) {
  if (threads <= 1) return multiply(product);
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
      multiply(product.part(row(strip), row(strip + 1) - row(strip), column(band), column(band + 1) - column(band)));
    }
  });
}

/// `multiply` is the loop for the type of `right`. `addend` may be undefined. `result` is contiguous, or undefined for
/// a new one.
template <class Element>
at::Tensor own_product(void (*multiply)(const simd::ProductWith<Element>&), const at::Tensor& left,
                       const at::Tensor& right, const at::Tensor& addend, at::Tensor result = {}) {
  if (!result.defined()) result = at::empty({left.size(0), right.size(1)}, left.options());
  constexpr double kLeastForAThread = 1 << 18;
  const double multiplications = static_cast<double>(left.numel()) * static_cast<double>(right.size(1));
  const double threads = std::min<double>(at::get_num_threads(), multiplications / kLeastForAThread);
  multiply_in_parallel(multiply,
                       {left.size(0),
                        right.size(1),
                        left.size(1),
                        {left.const_data_ptr<float>(), left.stride(0), left.stride(1)},
                        {static_cast<const Element*>(right.const_data_ptr()), right.stride(0), right.stride(1)},
                        result.mutable_data_ptr<float>(),
                        right.size(1),
                        addend.defined() ? addend.const_data_ptr<float>() : nullptr,
                        addend.defined() && addend.dim() == 2 ? addend.stride(0) : 0},
                       at::in_parallel_region() ? 1 : static_cast<int64_t>(threads));
  ++replaced_calls;
  return result;
}

}  // namespace lockstep::detail
