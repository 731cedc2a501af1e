#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/view_as_real.h>

#include <lockstep/formats/mapped_weights.h>
#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep::detail {

/// A checksum that takes one pass over a tensor where it lies, and so less than using it does: the sum of its elements
/// as integers. It is 0 for one that is sparse, or has no memory of its own. On a GPU, the host waits. One
/// that is untouched in its file takes no pass, and has another checksum than a copy of it.
inline int64_t bit_sum(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || tensor.is_quantized() || deferred_storage_of(tensor) != nullptr) return 0;
  if (const Origin* const origin = untouched_origin(tensor)) return origin->crc32();
  const at::Tensor plain = tensor.detach().resolve_conj().resolve_neg();
  const at::Tensor real = plain.is_complex() ? at::view_as_real(plain) : plain;
  if (real.element_size() == 1) return real.view(at::kByte).sum(at::kInt).item<int64_t>();
  // A wider type would need a copy.
  const at::ScalarType type = real.element_size() == 2 ? at::kShort : (real.element_size() == 4 ? at::kInt : at::kLong);
  return real.view(type).sum(type).item<int64_t>();
}

}  // namespace lockstep::detail
