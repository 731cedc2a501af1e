#include <lockstep/distributed/parallel/replica_check.h>

#include <lockstep/core/error.h>
#include <lockstep/distributed/parallel/spot_check.h>

namespace lockstep::detail {
namespace {

void check_edits_agree(const World& world, const Buckets& memory) {
  size_t culprit = memory.slots.size();
  for (const Bucket& bucket : memory.buckets) {
    const at::Tensor first = bucket.parameters.clone();
    world.broadcast(first);
    if (first.equal(bucket.parameters)) continue;
    for (const size_t index : bucket.slots) {
      const Slot& slot = memory.slots[index];
      if (slot.parameter.requires_grad() &&
          differs_past_rounding(slot.part_of(bucket.parameters), slot.part_of(first))) {
        culprit = std::min(culprit, index);
      }
    }
  }
  const std::vector<size_t> culprits = world.all_gather(culprit);
  const auto least = std::ranges::min_element(culprits);
  if (*least == memory.slots.size()) return;
  fail(quote(memory.slots[*least].name), " has been edited in place, and now differs between rank 0 and rank ",
       least - culprits.begin(),
       ". A forward pass must not change a parameter, as Embedding's max_norm does: make that edit after the "
       "optimizer's step, alike on all ranks. After an edit on one rank, call broadcast_weights()");
}

}  // namespace

bool differs_past_rounding(const at::Tensor& own, const at::Tensor& first) {
  const double tolerance = own.element_size() < 4 ? 2e-2 : 1e-3;
  if (own.numel() == 0) return false;
  const at::Tensor bound = first.abs().nan_to_num(0, 0, 0).max().mul(tolerance);
  const at::Tensor is_same = own.eq(first).logical_or(own.isnan().logical_and(first.isnan()));
  return !is_same.logical_or(own.sub(first).abs().le(bound)).all().item<bool>();
}

void ReplicaCheck::note_versions() {
  for (size_t slot = 0; slot < versions_.size(); ++slot) versions_[slot] = memory_.slots[slot].parameter._version();
}

bool ReplicaCheck::take_edits() {
  for (size_t slot = 0; slot < versions_.size(); ++slot) {
    const at::Tensor& parameter = memory_.slots[slot].parameter;
    is_edited_ = is_edited_ || (parameter._version() != versions_[slot] && parameter.requires_grad());
  }
  note_versions();
  return std::exchange(is_edited_, false);
}

void ReplicaCheck::compare_if_due(const World& world, bool any_rank_has_edits) {
  steps_with_edits_ = any_rank_has_edits ? steps_with_edits_ + 1 : 0;
  if (world.size() == 1 || !any_rank_has_edits) return;
  if (is_spot_check_due(steps_with_edits_)) {
    check_edits_agree(world.labelled("the comparison of edited parameters"), memory_);
  }
}

}  // namespace lockstep::detail
