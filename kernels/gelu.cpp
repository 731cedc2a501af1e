// LibTorch computes a tanh to the last bit, which takes several times as long as the exponential that GELU needs.

#include <ATen/Parallel.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/gelu_backward_cpu_dispatch.h>
#include <ATen/ops/gelu_cpu_dispatch.h>

#include <lockstep/kernels/replacements.h>

namespace lockstep::detail {
namespace {

bool suits_gelu(const at::Tensor& input, std::string_view approximation) {
  return approximation == "tanh" && has_host_floats(input) && input.is_non_overlapping_and_dense();
}

at::Tensor gelu_kernel(const at::Tensor& input, std::string_view approximation) {
  if (!suits_gelu(input, approximation)) return at::cpu::gelu(input, approximation);
  at::Tensor output = at::empty_like(input);
  const auto* inputs = input.const_data_ptr<float>();
  auto* outputs = output.mutable_data_ptr<float>();
  at::parallel_for(0, input.numel(), items_for_a_thread(1), [&](int64_t begin, int64_t end) {
    simd::loops->gelu(inputs + begin, outputs + begin, end - begin);
  });
  ++replaced_calls;
  return output;
}

at::Tensor gelu_backward_kernel(const at::Tensor& gradient, const at::Tensor& input, std::string_view approximation) {
  if (!suits_gelu(input, approximation) || !has_host_floats(gradient) || gradient.sizes() != input.sizes() ||
      gradient.strides() != input.strides()) {
    return at::cpu::gelu_backward(gradient, input, approximation);
  }
  at::Tensor result = at::empty_like(input);
  const auto* inputs = input.const_data_ptr<float>();
  const auto* gradients = gradient.const_data_ptr<float>();
  auto* results = result.mutable_data_ptr<float>();
  at::parallel_for(0, input.numel(), items_for_a_thread(1), [&](int64_t begin, int64_t end) {
    simd::loops->gelu_backward(inputs + begin, gradients + begin, results + begin, end - begin);
  });
  ++replaced_calls;
  return result;
}

}  // namespace

void replace_gelu(torch::Library& library) {
  library.impl("gelu", TORCH_FN(gelu_kernel));
  library.impl("gelu_backward", TORCH_FN(gelu_backward_kernel));
}

}  // namespace lockstep::detail
