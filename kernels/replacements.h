#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <lockstep/kernels/kernels.h>
#include <lockstep/kernels/simd/loops.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail {

/// Who computes matrix products.
enum class Products : uint8_t { LibTorch, Own };

// Each registers its kernels.

void replace_products(torch::Library& library, Products products);
void replace_embedding_backward(torch::Library& library);

// These need `simd::loops`.

void replace_attention(torch::Library& library);
void replace_convolution(torch::Library& library, Products products);
void replace_gelu(torch::Library& library);
void replace_max_pool(torch::Library& library);

/// Whether it is a float32 tensor in ordinary host memory, with at least one element.
inline bool has_host_floats(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         tensor.scalar_type() == at::kFloat && tensor.numel() > 0;
}

/// Autograd stands in for some gradients with zeroes that have no memory, and cannot be written to.
inline bool is_symbolic_zero(const at::Tensor& tensor) {
  return tensor._is_zerotensor();
}

/// Whether it `has_host_floats` that are all there is to it. Code that the dispatcher does not call must ask this.
inline bool has_plain_floats(const at::Tensor& tensor) {
  return has_host_floats(tensor) && !tensor.is_neg() && !is_symbolic_zero(tensor) && !has_tangent(tensor);
}

/// The fewest items of so many elements each that repay a thread.
inline int64_t items_for_a_thread(int64_t elements) {
  constexpr int64_t kLeastElements = 16384;
  return (kLeastElements + elements - 1) / elements;
}

}  // namespace lockstep::detail
