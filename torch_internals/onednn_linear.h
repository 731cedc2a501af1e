#pragma once

#include <optional>

#include <ATen/core/Tensor.h>

// LibTorch's way into its own oneDNN, which it keeps for its compiler. Linking a second copy is no option: their
// symbols clash, and slow both down.

namespace lockstep::detail {

bool has_onednn_linear();

/// `left` times `right`, plus any `bias`, for dense float32 matrices on the CPU. Autograd does not record it.
at::Tensor onednn_linear(const at::Tensor& left, const at::Tensor& right, const std::optional<at::Tensor>& bias);

}  // namespace lockstep::detail
