#include <lockstep/engine/data/upload.h>

#include <ATen/ops/empty_like.h>

#include <lockstep/torch_internals/host_copy.h>

namespace lockstep {

at::Tensor detail::pinned_copy(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || tensor.layout() != at::kStrided || tensor.numel() == 0) return tensor;
  return at::empty_like(tensor, tensor.options().pinned_memory(true)).copy_(tensor);
}

at::Tensor upload(const at::Tensor& tensor, at::Device device) {
  if (!tensor.defined()) return tensor;
  if (!tensor.is_cpu() || device.is_cpu()) return tensor.to(device);
  return detail::upload_pinned(detail::pinned_copy(tensor), device);
}

}  // namespace lockstep
