#include <lockstep/distributed/step/buckets.h>

#include <map>

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/InferenceMode.h>

#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep::detail {
namespace {

int64_t round_up(int64_t value, int64_t unit) {
  return (value + unit - 1) / unit * unit;
}

Partition shards_within(const Partition& of_bucket, const Slot& slot) {
  const auto within_slot = [&](int64_t place) { return std::clamp(place, slot.offset, slot.offset + slot.length); };
  std::vector<int64_t> lengths(of_bucket.parts());
  for (int rank = 0; rank < of_bucket.parts(); ++rank) {
    lengths[rank] = within_slot(of_bucket.start(rank + 1)) - within_slot(of_bucket.start(rank));
  }
  return Partition::of_lengths(lengths);
}

}  // namespace

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor;
}

std::vector<int64_t> strides_for(const at::Tensor& parameter, bool channels_last) {
  if (channels_last && parameter.dim() == 4) return c10::get_channels_last_strides_2d(parameter.sizes());
  if (channels_last && parameter.dim() == 5) return c10::get_channels_last_strides_3d(parameter.sizes());
  return parameter.is_non_overlapping_and_dense() ? parameter.strides().vec() : parameter.contiguous().strides().vec();
}

at::Tensor Slot::own_part_of(const at::Tensor& own, const Bucket& home, int rank) const {
  const int64_t first = std::clamp<int64_t>(offset - home.shards.start(rank), 0, own.numel());
  return own.narrow(0, first, shards.length(rank));
}

at::Tensor Slot::alias_in(const at::Tensor& flat, at::IntArrayRef strides) const {
  return at::from_blob(
      buffer_of(flat).slice(offset, 0).data, parameter.sizes(), strides, [flat](void* /*data*/) {},
      flat.options().dtype(parameter.scalar_type()), flat.device());
}

Buckets::Buckets(World ranks, ShardOwners dividers, const std::vector<NamedTensor>& parameters,
                 const BucketLayout& cuts)
    : world(std::move(ranks)), owners(std::move(dividers)), layout(cuts) {
  for (const auto& [name, tensor] : parameters) slots.push_back({.name = name, .parameter = tensor});
  std::vector<int64_t> filled_bytes;
  std::map<at::ScalarType, size_t> filling;
  for (size_t index = slots.size(); index-- > 0;) {
    Slot& slot = slots[index];
    const at::ScalarType type = c10::toRealValueType(slot.parameter.scalar_type());
    if (!filling.contains(type) || filled_bytes[filling[type]] >= layout.bucket_bytes) {
      filling[type] = buckets.size();
      buckets.push_back({type});
      filled_bytes.push_back(0);
    }
    slot.bucket = filling[type];
    int64_t& bytes = filled_bytes[slot.bucket];
    slot.offset = bytes / static_cast<int64_t>(c10::elementSize(type));
    slot.length = static_cast<int64_t>(slot.parameter.nbytes() / c10::elementSize(type));
    bytes += round_up(std::max<int64_t>(1, static_cast<int64_t>(slot.parameter.nbytes())), layout.alignment);
  }
  for (size_t index = 0; index < buckets.size(); ++index) {
    const auto element_size = static_cast<int64_t>(c10::elementSize(buckets[index].type));
    const int64_t bytes = round_up(filled_bytes[index], layout.alignment * (layout.equal_shards ? owners.size() : 1));
    buckets[index].shards = Partition::even(bytes / element_size, owners.size(), layout.alignment / element_size);
  }
  for (size_t index = 0; index < slots.size(); ++index) {
    Bucket& bucket = buckets[slots[index].bucket];
    bucket.slots.push_back(index);
    slots[index].shards = shards_within(bucket.shards, slots[index]);
  }
}

void Buckets::set_own_parameters(size_t bucket, const at::Tensor& own) {
  buckets[bucket].own_parameters = own;
  for (const size_t slot : buckets[bucket].slots)
    slots[slot].own_parameter = slots[slot].own_part_of(own, buckets[bucket], owners.rank());
}

void Buckets::set_own_gradients(size_t bucket, const at::Tensor& own) {
  buckets[bucket].own_gradients = own;
  for (const size_t slot : buckets[bucket].slots)
    slots[slot].own_gradient = own.defined() ? slots[slot].own_part_of(own, buckets[bucket], owners.rank()) : own;
}

void Buckets::set_gradients(size_t bucket, const at::Tensor& block) {
  const c10::InferenceMode with_versions(false);
  buckets[bucket].gradients = block;
  for (const size_t index : buckets[bucket].slots) {
    Slot& slot = slots[index];
    const at::Tensor& like = slot.gradient.defined() ? slot.gradient : slot.parameter;
    slot.gradient = block.defined() ? slot.alias_in(block, like.strides())
                                    : at::empty_strided(like.sizes(), like.strides(), like.options().device(at::kMeta));
  }
}

void Buckets::exchange(Operation operation, const char* label,
                       const std::function<void(TensorCollectives&)>& body) const {
  const auto work = [&](Group& group, const Call& call) {
    group.checked_call(call, {}, [&](Collectives& /*all*/) { body(owners.collectives(group, call)); });
  };
  Dispatch::run(world, Plan{Call{.operation = operation, .label = Label(label)}, work, world.device()});
}

}  // namespace lockstep::detail
