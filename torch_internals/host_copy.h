#pragma once

// A small tensor that Lockstep uploads keeps the copy that it came from, so the host can read it without waiting.

#include <cstdint>
#include <utility>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

struct HostCopy final : c10::BackendMeta {
  HostCopy(const at::Tensor& uploaded, at::Tensor source)
      : owner(uploaded.unsafeGetTensorImpl()), version(uploaded._version()), tensor(std::move(source)) {}

  /// LibTorch hands this on to shallow copies, which may count their versions apart.
  const c10::TensorImpl* owner;
  int64_t version;
  at::Tensor tensor;
};

/// Returns `made`, which is a new tensor with the values of `source`. Nothing may write to `source` afterwards.
inline at::Tensor keeping_host_copy(at::Tensor made, const at::Tensor& source) {
  constexpr int64_t kMostElements = int64_t{1} << 20U;
  if (!made.is_cpu() && !made.is_inference() && source.layout() == at::kStrided && source.dim() <= 2 &&
      source.numel() <= kMostElements && made.strides() == source.strides()) {
    made.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<HostCopy>(made, source.detach()));
  }
  return made;
}

/// `pinned` on `device`, without a wait. Nothing may write to it afterwards.
inline at::Tensor upload_pinned(const at::Tensor& pinned, at::Device device) {
  return keeping_host_copy(pinned.to(device, pinned.scalar_type(), /*non_blocking=*/true), pinned);
}

/// The tensor's values on the host, to be read only. For one on a GPU that is undefined, unless it is such an upload or
/// a view of one, and has not been written to.
inline at::Tensor host_copy_of(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  c10::TensorImpl* const whole = (tensor.is_view() ? tensor._base() : tensor).unsafeGetTensorImpl();
  const auto* const copy = dynamic_cast<const HostCopy*>(whole->get_backend_meta());
  if (copy == nullptr || copy->owner != whole || copy->version != tensor._version() ||
      copy->tensor.dtype() != tensor.dtype()) {
    return {};
  }
  return copy->tensor.as_strided(tensor.sizes(), tensor.strides(),
                                 copy->tensor.storage_offset() + tensor.storage_offset());
}

}  // namespace lockstep::detail
