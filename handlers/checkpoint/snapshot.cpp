#include <lockstep/handlers/checkpoint/snapshot.h>

#include <lockstep/core/large_tensor.h>
#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep::detail {
namespace {

/// Whether nothing else can reach its memory. That of `from_blob` is not resizable.
bool is_unshared(const at::Tensor& tensor) {
  return tensor.use_count() == 1 && tensor.storage().use_count() == 1 && tensor.storage().resizable();
}

at::Tensor copy_on_host(const at::Tensor& tensor) {
  const TensorLayout layout = TensorLayout::contiguous(tensor.scalar_type(), tensor.sizes());
  return large_tensor(layout.sizes, layout.strides, layout.type).copy_(tensor.detach());
}

}  // namespace

Safetensors detached(Safetensors state, bool keeps_shares) {
  for (auto& [name, tensor] : state.tensors) {
    if (!tensor.defined() || tensor.layout() != at::kStrided)
      fail("cannot save ", quote(name), ": it is not a dense tensor");
    if (std::optional<Share> share = keeps_shares ? share_of(tensor) : std::nullopt) {
      share->values = copy_on_host(share->values);
      tensor = share_only(TensorLayout::of(tensor), *share);
    } else if (!is_unshared(tensor) || !tensor.is_cpu() || !tensor.is_contiguous() || tensor.requires_grad()) {
      tensor = copy_on_host(tensor);
    }
  }
  return state;
}

}  // namespace lockstep::detail
