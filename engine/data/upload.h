#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

/// `tensor` on `device`. From the CPU to a GPU it goes through pinned memory on the current stream, so the host does
/// not wait, and the source may be changed at once.
at::Tensor upload(const at::Tensor& tensor, at::Device device);

namespace detail {

/// A copy in page-locked memory, which a GPU reads by itself. LibTorch keeps it from reuse until such a read is done.
/// Only dense CPU tensors are copied.
at::Tensor pinned_copy(const at::Tensor& tensor);

}  // namespace detail
}  // namespace lockstep
