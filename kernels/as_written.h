#pragma once

#include <functional>
#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

using TensorFunction = std::function<at::Tensor(at::TensorList inputs)>;

/// For a backward pass that a kernel does not suit, such as one that is differentiated in turn. Runs the operators that
/// the kernel stands for, and gives the gradient of each input that requires one. The others are undefined.
std::vector<at::Tensor> gradients_as_written(const TensorFunction& written, std::vector<at::Tensor> inputs,
                                             const at::Tensor& result_gradient);

}  // namespace lockstep::detail
