#include <lockstep/distributed/parallel/replica_check.h>

#include <ATen/ops/tensor.h>

#include <lockstep/core/error.h>
#include <lockstep/distributed/parallel/bit_sum.h>
#include <lockstep/distributed/parallel/model_check.h>
#include <lockstep/distributed/parallel/spot_check.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail {
namespace {

/// The place of the first that differs from rank 0's, or else their number. They may be most of a model, so only those
/// travel whose checksums differ.
size_t first_frozen_that_differs(const World& world, const std::vector<NamedTensor>& frozen) {
  if (frozen.empty()) return 0;
  std::vector<int64_t> sums;
  sums.reserve(frozen.size());
  for (const NamedTensor& parameter : frozen) sums.push_back(bit_sum(parameter.tensor));
  const at::Tensor of_first = at::tensor(sums);
  world.broadcast(of_first);
  const at::Tensor is_suspect = of_first.ne(at::tensor(sums));
  world.all_reduce(is_suspect);
  size_t culprit = frozen.size();
  for (int64_t place = 0; place < std::ssize(frozen); ++place) {
    if (!is_suspect[place].item<bool>()) continue;
    const at::Tensor own = as_real(frozen[place].tensor.detach());
    const at::Tensor first = own.clone();
    world.broadcast(first);
    if (own.is_floating_point() ? differs_past_rounding(own, first) : !own.equal(first))
      culprit = std::min<size_t>(culprit, place);
  }
  return culprit;
}

void check_edits_agree(const World& world, const Buckets& memory, const std::vector<NamedTensor>& frozen) {
  const size_t slots = memory.slots.size();
  size_t culprit = slots + first_frozen_that_differs(world, frozen);
  for (const Bucket& bucket : memory.buckets) {
    const at::Tensor first = bucket.parameters.clone();
    world.broadcast(first);
    if (first.equal(bucket.parameters)) continue;
    for (const size_t index : bucket.slots) {
      const Slot& slot = memory.slots[index];
      if (differs_past_rounding(slot.part_of(bucket.parameters), slot.part_of(first))) {
        culprit = std::min(culprit, index);
      }
    }
  }
  const std::vector<size_t> culprits = world.all_gather(culprit);
  const auto least = std::ranges::min_element(culprits);
  if (*least == slots + frozen.size()) return;
  fail(quote(*least < slots ? memory.slots[*least].name : frozen[*least - slots].name),
       " has been edited in place, and now differs between rank 0 and rank ", least - culprits.begin(),
       ". A forward pass must not change a parameter, as Embedding's max_norm does: make that edit after the "
       "optimizer's step, alike on all ranks. Statistics of a rank's own rows belong in a buffer. After an edit on one "
       "rank, call broadcast_weights()");
}

}  // namespace

bool differs_past_rounding(const at::Tensor& own, const at::Tensor& first) {
  const double tolerance = own.element_size() < 4 ? 2e-2 : 1e-3;
  if (own.numel() == 0) return false;
  const at::Tensor bound = first.abs().nan_to_num(0, 0, 0).max().mul(tolerance);
  const at::Tensor is_same = own.eq(first).logical_or(own.isnan().logical_and(first.isnan()));
  return !is_same.logical_or(own.sub(first).abs().le(bound)).all().item<bool>();
}

ReplicaCheck::ReplicaCheck(const Buckets& memory, const ModuleAccess& module) : memory_(memory) {
  for (NamedTensor& parameter : without_repeats(module.parameters())) {
    if (!parameter.tensor.is_inference()) parameters_.push_back(parameter.tensor);
    if (!parameter.tensor.requires_grad()) frozen_.push_back(std::move(parameter));
  }
  versions_.resize(parameters_.size());
}

void ReplicaCheck::note_versions() {
  for (size_t place = 0; place < versions_.size(); ++place) versions_[place] = version_of(parameters_[place]);
}

bool ReplicaCheck::take_edits() {
  for (size_t place = 0; place < versions_.size(); ++place)
    is_edited_ = is_edited_ || version_of(parameters_[place]) != versions_[place];
  note_versions();
  return std::exchange(is_edited_, false);
}

void ReplicaCheck::compare_if_due(const World& world, int ranks_with_edits) {
  steps_with_edits_ = ranks_with_edits > 0 ? steps_with_edits_ + 1 : 0;
  if (world.size() == 1 || ranks_with_edits == 0) return;
  if (ranks_with_edits < world.size() || is_spot_check_due(steps_with_edits_)) {
    check_edits_agree(world.labelled("the comparison of edited parameters"), memory_, frozen_);
  }
}

}  // namespace lockstep::detail
