#include <lockstep/distributed/step/gradient_store.h>

#include <algorithm>

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail {

size_t GradientStore::gradient_count() const {
  return std::ranges::count_if(states_, &SlotState::has_gradient);
}

void GradientStore::set_has_gradient(size_t slot, bool has_gradient) {
  states_[slot].has_gradient = has_gradient;
  states_[slot].has_left = false;
  if (has_gradient) note_written(slot);
}

void GradientStore::acquire(size_t bucket) {
  if (memory_.buckets[bucket].gradients.defined()) return;
  const c10::InferenceMode for_later_steps(false);
  allocate(bucket);
  for (const size_t slot : memory_.buckets[bucket].slots) note_written(slot);
}

void GradientStore::release_if_empty() {
  if (gradient_count() > 0) return;
  for (size_t bucket = 0; bucket < memory_.buckets.size(); ++bucket) {
    if (memory_.buckets[bucket].gradients.defined()) let_go(bucket);
  }
}

void GradientStore::zero_unused(size_t bucket) {
  if (!memory_.buckets[bucket].gradients.defined()) return;
  for (const size_t slot : memory_.buckets[bucket].slots) {
    if (!is_in_bucket(slot) && !std::exchange(states_[slot].is_zero, true)) memory_.slots[slot].gradient.zero_();
  }
}

at::Tensor GradientStore::hand_over(size_t bucket) {
  at::Tensor block = memory_.buckets[bucket].gradients;
  if (!block.defined()) return block;
  let_go(bucket);
  for (const size_t slot : memory_.buckets[bucket].slots) states_[slot].has_left = true;
  return block;
}

void GradientStore::all_gather(const char* reader) {
  memory_.exchange(Operation::AllGather, reader, [&](TensorCollectives& ranks) {
    for (const Bucket& bucket : memory_.buckets) {
      if (bucket.gradients.defined()) ranks.all_gather(bucket.gradients, bucket.shards);
    }
  });
}

void GradientStore::discard(size_t slot) {
  memory_.slots[slot].parameter.mutable_grad().reset();
  states_[slot].has_gradient = false;
}

void GradientStore::scale(const DeviceScalar& factor) {
  for (const Bucket& bucket : memory_.buckets) {
    if (bucket.gradients.defined()) factor.scale(bucket.gradients);
  }
  keep_own_shards();
  // A factor of NaN, from clipping a NaN gradient, has also reached the slots that held zeroes.
  if (factor.is_known() && factor.is_finite().is(1)) return;
  for (SlotState& state : states_) state.is_zero = false;
}

void GradientStore::attach() const {
  for (size_t slot = 0; slot < states_.size(); ++slot) {
    if (is_in_bucket(slot)) memory_.slots[slot].parameter.mutable_grad() = memory_.slots[slot].gradient;
  }
}

void GradientStore::detach() const {
  for (const Slot& slot : memory_.slots) slot.parameter.mutable_grad().reset();
}

bool GradientStore::is_attached(size_t slot) const {
  return memory_.slots[slot].parameter.mutable_grad().is_same(memory_.slots[slot].gradient);
}

bool GradientStore::is_rewritten(size_t slot) const {
  return version_of(memory_.slots[slot].gradient) != states_[slot].version;
}

void GradientStore::note_versions() {
  for (size_t slot = 0; slot < states_.size(); ++slot) states_[slot].version = version_of(memory_.slots[slot].gradient);
}

bool GradientStore::is_edited(bool were_attached) const {
  for (size_t slot = 0; slot < states_.size(); ++slot) {
    if (has_gradient(slot) && (is_rewritten(slot) || (were_attached && !is_attached(slot)))) return true;
  }
  return false;
}

void GradientStore::discard_cleared() {
  for (size_t slot = 0; slot < states_.size(); ++slot) {
    if (!is_in_bucket(slot)) continue;
    if (!is_attached(slot) || (is_rewritten(slot) && !memory_.slots[slot].gradient.any().item<bool>())) discard(slot);
  }
}

void GradientStore::adopt_edits() {
  const c10::NoGradGuard no_grad;
  for (size_t bucket = 0; bucket < memory_.buckets.size(); ++bucket) acquire(bucket);
  for (size_t slot = 0; slot < states_.size(); ++slot) {
    at::Tensor& gradient = memory_.slots[slot].parameter.mutable_grad();
    set_has_gradient(slot, gradient.defined());
    if (gradient.defined() && !is_attached(slot)) gradient = memory_.slots[slot].gradient.copy_(gradient);
  }
  keep_own_shards();
}

}  // namespace lockstep::detail
