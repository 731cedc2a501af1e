#pragma once

// A batch norm's passes over its input [N, C, ...], cut where a batch that is held in parts must combine their results.
// Tensors are float32 or float64, on any device. Channels-last float32 on the CPU is read once by each function, and
// summed in float64. Anything else is left to ordinary operators.

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// [2, C] of float64: each channel's mean and biased variance. `input` must not be empty.
at::Tensor channel_moments(const at::Tensor& input);

/// [2, C]: each channel's sums of `gradient`, and of `gradient * (input - mean)`.
at::Tensor channel_gradient_sums(const at::Tensor& gradient, const at::Tensor& input, const at::Tensor& mean);

/// `(gradient - ((input - mean) * slope + offset)) * scale`. The last four have a value for each channel.
at::Tensor batch_norm_input_gradient(const at::Tensor& gradient, const at::Tensor& input, const at::Tensor& mean,
                                     const at::Tensor& slope, const at::Tensor& offset, const at::Tensor& scale);

}  // namespace lockstep::detail
