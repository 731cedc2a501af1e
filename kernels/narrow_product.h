#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// `left` times `right`, plus any `bias`, with `right` taken in the type of `left`. Both are matrices on any device.
/// On the CPU it widens a 16-bit `right` as it goes, and makes no whole copy. It is for code that autograd and autocast
/// do not see.
at::Tensor narrow_product(const at::Tensor& left, const at::Tensor& right, const at::Tensor& bias = {});

}  // namespace lockstep::detail
