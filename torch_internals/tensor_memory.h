#pragma once

#include <utility>

#include <ATen/core/Tensor.h>

#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep::detail {

/// Keeps a tensor's `id_of` from being given to another, but neither the tensor nor its memory alive.
class WeakTensor {
 public:
  explicit WeakTensor(const at::Tensor& tensor) : tensor_(tensor.getIntrusivePtr()) {}

  [[nodiscard]] bool is_gone() const { return tensor_.expired(); }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor_;
};

/// Whether it is a contiguous CPU tensor that covers its storage, whose memory LibTorch may move.
inline bool has_own_memory(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.has_storage() &&
         deferred_storage_of(tensor) == nullptr && tensor.storage().resizable() && tensor.is_contiguous() &&
         tensor.storage().nbytes() == tensor.nbytes();
}

template <class Owner>
void delete_owner(void* owner) {
  delete static_cast<Owner*>(owner);
}

/// Gives such a tensor, and its views, the memory at `start` in the place of its own. It keeps `owner` alive.
template <class Owner>
void replace_memory(const at::Tensor& tensor, void* start, Owner owner) {
  tensor.storage().set_data_ptr_noswap({start, new Owner(std::move(owner)), delete_owner<Owner>, at::kCPU});
}

/// What `replace_memory` has given to a tensor or its base, or null.
template <class Owner>
const Owner* memory_owner(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage() || deferred_storage_of(tensor) != nullptr) return nullptr;
  return tensor.storage().data_ptr().cast_context<Owner>(delete_owner<Owner>);
}

}  // namespace lockstep::detail
