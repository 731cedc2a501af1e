#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// An uninitialised CPU tensor that is about to be written whole. It asks for huge pages, since faulting in small ones
/// takes several times as long as filling them.
at::Tensor large_tensor(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType type);

}  // namespace lockstep::detail
