#include <lockstep/distributed/step/spare_memory.h>

#include <algorithm>

#include <lockstep/core/large_tensor.h>

namespace lockstep::detail {
namespace {

/// Points `tensor` into `block`, which it then keeps alive, or nowhere if that is undefined.
void rebind(const at::Tensor& tensor, const at::Tensor& block, int64_t offset) {
  void* const start = block.defined() ? buffer_of(block).slice(offset, 0).data : nullptr;
  tensor.storage().set_data_ptr_noswap(
      c10::InefficientStdFunctionContext::makeDataPtr(start, [block](void*) {}, at::kCPU));
}

void rebind_bucket(Buckets& memory, Bucket& bucket, const at::Tensor& block) {
  rebind(bucket.gradients, block, 0);
  for (const size_t slot : bucket.slots) rebind(memory.slots[slot].gradient, block, memory.slots[slot].offset);
  bucket.gradients_by_rank = {block.defined() ? buffer_of(block).data : nullptr};
}

}  // namespace

void acquire_gradient_memory(Buckets& memory, size_t bucket) {
  Bucket& it = memory.buckets[bucket];
  if (!memory.spares_gradients || it.gradients_by_rank.front() != nullptr) return;
  rebind_bucket(memory, it, large_tensor(it.gradients.sizes(), {1}, it.gradients.scalar_type()));
}

void adopt_gradient_memory(Buckets& memory, size_t slot, const at::Tensor& gradient) {
  const Slot& place = memory.slots[slot];
  Bucket& bucket = memory.buckets[place.bucket];
  if (!memory.spares_gradients || bucket.gradients_by_rank.front() != nullptr) return;
  const bool fills_bucket = gradient.strides() == place.gradient.strides() &&
                            gradient.dtype() == bucket.gradients.dtype() && !gradient.is_neg() &&
                            gradient.storage_offset() == 0 && gradient.storage().resizable() &&
                            gradient.storage().nbytes() == bucket.gradients.nbytes();
  // An addition gives both of its operands one memory.
  const auto has_it = [&](const Bucket& other) { return other.gradients_by_rank.front() == gradient.const_data_ptr(); };
  if (fills_bucket && std::ranges::none_of(memory.buckets, has_it))
    rebind_bucket(memory, bucket, gradient.detach().as_strided(bucket.gradients.sizes(), {1}));
}

void release_gradient_memory(Buckets& memory, size_t bucket) {
  Bucket& it = memory.buckets[bucket];
  const auto is_held = [&](size_t slot) {
    const at::Tensor& gradient = memory.slots[slot].gradient;
    return gradient.use_count() > 1 || gradient.storage().use_count() > 1;
  };
  if (memory.spares_gradients && it.gradients_by_rank.front() != nullptr && std::ranges::none_of(it.slots, is_held))
    rebind_bucket(memory, it, {});
}

}  // namespace lockstep::detail
