#include <lockstep/kernels/convolution_guard.h>

#include <algorithm>
#include <mutex>

#include <ATen/ops/convolution_backward_compositeexplicitautograd_dispatch.h>

#include <lockstep/kernels/registration.h>

namespace lockstep::detail {

std::tuple<at::Tensor, at::Tensor, at::Tensor> safe_convolution_backward(
    const at::Tensor& gradient, const at::Tensor& input, const at::Tensor& weight, at::OptionalIntArrayRef bias_sizes,
    at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
    at::IntArrayRef output_padding, int64_t groups, std::array<bool, 3> wanted) {
  constexpr int64_t kWidestVector = 16;
  const auto is_one = [](int64_t size) { return size == 1; };
  const bool is_at_risk = wanted[1] && weight.dim() > 2 && weight.size(1) < kWidestVector &&
                          std::ranges::all_of(weight.sizes().slice(2), is_one) && !std::ranges::all_of(stride, is_one);
  const auto operand = [&](const at::Tensor& tensor) {
    return is_at_risk ? tensor.clone(at::MemoryFormat::Contiguous) : tensor;
  };
  return at::compositeexplicitautograd::convolution_backward(gradient, operand(input), operand(weight), bias_sizes,
                                                             stride, padding, dilation, transposed, output_padding,
                                                             groups, wanted);
}

void guard_convolution() {
  static std::once_flag once;
  std::call_once(once, register_cpu_kernels, [](torch::Library& library) {
    library.impl("convolution_backward", TORCH_FN(safe_convolution_backward));
  });
}

}  // namespace lockstep::detail
