#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// A tensor of 16-bit or smaller floats as float32. Any other is returned as it is.
inline at::Tensor at_least_float32(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_floating_point() && tensor.element_size() < 4 ? tensor.to(at::kFloat) : tensor;
}

}  // namespace lockstep::detail
