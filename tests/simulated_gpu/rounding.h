#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace lockstep::testing::simulated {

/// Makes one call of the CPU's kernel round otherwise, in the ways that CUDA's do. Equal calls still give equal bits.
///
/// - Convolutions and products round their inputs to TF32, where LibTorch's switches allow that.
/// - A division by a number of the host is a product with its reciprocal.
/// - Sums and transcendental functions differ in their last two bits, and sums in another way for each shape.
void call_with_gpu_rounding(const c10::OperatorHandle& op, torch::jit::Stack& stack, bool has_host_number);

}  // namespace lockstep::testing::simulated
