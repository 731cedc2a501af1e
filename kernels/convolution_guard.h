#pragma once

#include <array>
#include <tuple>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// LibTorch's. For a strided 1 x 1 kernel over fewer channels than a vector holds, its oneDNN writes out of bounds and
/// gives a wrong weight gradient if the operands are channels-last, so there it gets plain copies.
std::tuple<at::Tensor, at::Tensor, at::Tensor> safe_convolution_backward(
    const at::Tensor& gradient, const at::Tensor& input, const at::Tensor& weight, at::OptionalIntArrayRef bias_sizes,
    at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
    at::IntArrayRef output_padding, int64_t groups, std::array<bool, 3> wanted);

/// Puts that in LibTorch's place, once and for the whole process. It is a correction, so no option declines it. Call it
/// before `replace_kernels`, whose convolution then takes over and keeps the guard.
void guard_convolution();

}  // namespace lockstep::detail
