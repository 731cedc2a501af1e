#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// Whether one tensor is a view of the other, or both of a third. Unlike `is_alias_of` it reads no address, which a
/// sharded parameter has only while an operator uses it.
inline bool have_one_storage(const at::Tensor& one, const at::Tensor& other) {
  return one.has_storage() && other.has_storage() &&
         one.storage().unsafeGetStorageImpl() == other.storage().unsafeGetStorageImpl();
}

}  // namespace lockstep::detail
