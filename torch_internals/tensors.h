#pragma once

#include <cstddef>
#include <cstdint>

#include <ATen/core/Tensor.h>

// What LibTorch knows about a tensor, and has no public way to ask.

namespace lockstep::detail {

/// The same for all handles of one tensor, as Python's `id` is, also after `set_data`. A view has another. It is also
/// the key of a parameter's state in a `torch::optim` optimizer.
using TensorId = void*;

inline TensorId id_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl();
}

/// It changes whenever an operator writes to the tensor or to a view of it. An inference tensor has none, and throws.
inline int64_t version_of(const at::Tensor& tensor) {
  return tensor._version();
}

/// Call it after writing to a tensor's memory without an operator, so that autograd refuses a graph that needs the
/// earlier values.
inline void mark_written(const at::Tensor& tensor) {
  tensor.unsafeGetTensorImpl()->bump_version();
}

/// Whether one tensor is a view of the other, or both of a third. Unlike `is_alias_of` it reads no address, which a
/// sharded parameter has only while an operator uses it.
inline bool have_one_storage(const at::Tensor& one, const at::Tensor& other) {
  return one.has_storage() && other.has_storage() &&
         one.storage().unsafeGetStorageImpl() == other.storage().unsafeGetStorageImpl();
}

/// Whether it is a dual tensor of forward-mode differentiation.
inline bool has_tangent(const at::Tensor& tensor) {
  return tensor._fw_grad(0).defined();
}

/// The bytes that a storage needs to hold such a tensor. Throws if their number overflows.
size_t storage_bytes_for(at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset, at::ScalarType type);

/// A number in a tensor's place, as Python passes one: it does not widen the type of an operator's result.
at::Tensor wrapped_number(const c10::Scalar& number);

}  // namespace lockstep::detail
