#include <lockstep/distributed/step/buckets.h>

#include <functional>
#include <map>

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

#include <lockstep/distributed/backends/tensor_collectives.h>
#include <lockstep/distributed/collectives/shared_tensor.h>
#include <lockstep/distributed/sharding/shard_buckets.h>
#include <lockstep/distributed/sharding/sharded_model.h>

namespace lockstep::detail {
namespace {

int64_t round_up(int64_t value, int64_t unit) {
  return (value + unit - 1) / unit * unit;
}

/// Part of `flat` that keeps it alive but is no view of it: it has its own version counter, and `torch::save` writes
/// only its own elements.
at::Tensor alias(const at::Tensor& flat, const Slot& slot, at::IntArrayRef strides) {
  return at::from_blob(
      buffer_of(flat).slice(slot.offset, 0).data, slot.parameter.sizes(), strides, [flat](void* /*data*/) {},
      flat.options().dtype(slot.parameter.scalar_type()), flat.device());
}

/// Zeroed bytes on each rank.
struct FlatMemory {
  /// This rank's `count` elements from byte `offset` on.
  std::function<at::Tensor(int64_t offset, int64_t count, at::ScalarType type)> part;

  /// Empty unless the host's kernels can address every rank's.
  std::vector<std::byte*> by_rank;
};

FlatMemory allocate_flat(const World& world, int64_t bytes, bool tries_shared_memory) {
  FlatMemory memory;
  if (const auto allocation = !tries_shared_memory
                                  ? nullptr
                                  : allocate_shared(world, {.label = Label("DataParallel's buckets")}, bytes,
                                                    "the model is not in shared memory, so its steps are slower")) {
    for (const auto& region : allocation->by_rank) memory.by_rank.push_back(region.get());
    memory.part = [allocation, own = memory.by_rank[world.rank()]](int64_t offset, int64_t count, at::ScalarType type) {
      return shared_tensor(allocation, own + offset, {count}, type);
    };
    return memory;
  }
  const at::Tensor own = at::zeros({bytes}, at::device(world.device()).dtype(at::kByte));
  if (tries_shared_memory && world.size() == 1) memory.by_rank = {buffer_of(own).data};
  memory.part = [own](int64_t offset, int64_t count, at::ScalarType type) {
    return at::from_blob(
        buffer_of(own).data + offset, {count}, [own](void* /*data*/) {}, own.options().dtype(type), own.device());
  };
  return memory;
}

Partition shards_within(const Partition& of_bucket, const Slot& slot) {
  const auto within_slot = [&](int64_t place) { return std::clamp(place, slot.offset, slot.offset + slot.length); };
  std::vector<int64_t> lengths(of_bucket.parts());
  for (int rank = 0; rank < of_bucket.parts(); ++rank) {
    lengths[rank] = within_slot(of_bucket.start(rank + 1)) - within_slot(of_bucket.start(rank));
  }
  return Partition::of_lengths(lengths);
}

int64_t bytes_of(const Bucket& bucket) {
  return bucket.shards.total() * static_cast<int64_t>(c10::elementSize(bucket.type));
}

/// Gives memory to the parameters, and to the gradients unless those are sharded.
void allocate_replicas(Buckets& it, const World& world, bool tries_shared_memory) {
  int64_t total = 0;
  for (const Bucket& bucket : it.buckets) total += bytes_of(bucket);
  const bool holds_gradients = !it.spares_gradients && !it.shards_gradients;
  const FlatMemory memory = allocate_flat(world, holds_gradients ? 2 * total : total, tries_shared_memory);
  it.is_shared = !memory.by_rank.empty();
  int64_t start = 0;
  for (Bucket& bucket : it.buckets) {
    const int64_t count = bucket.shards.total();
    bucket.parameters = memory.part(start, count, bucket.type);
    bucket.own_parameters = part_of(bucket.parameters, bucket.shards, it.owners.rank());
    if (holds_gradients) bucket.gradients = memory.part(total + start, count, bucket.type);
    if (it.spares_gradients) bucket.gradients = at::empty({count}, bucket.type);
    for (std::byte* const region : memory.by_rank) {
      bucket.parameters_by_rank.push_back(region + start);
      bucket.gradients_by_rank.push_back(holds_gradients ? region + total + start : buffer_of(bucket.gradients).data);
    }
    start += bytes_of(bucket);
  }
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

std::vector<Bucket> cut_buckets(std::vector<Slot>& slots, int64_t bucket_bytes, const BucketLayout& layout,
                                int owners) {
  std::vector<Bucket> buckets;
  std::vector<int64_t> filled_bytes;
  std::map<at::ScalarType, size_t> filling;
  for (size_t index = slots.size(); index-- > 0;) {
    Slot& slot = slots[index];
    const at::ScalarType type = c10::toRealValueType(slot.parameter.scalar_type());
    if (!filling.contains(type) || filled_bytes[filling[type]] >= bucket_bytes) {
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
    const int64_t bytes = round_up(filled_bytes[index], layout.alignment * (layout.equal_shards ? owners : 1));
    buckets[index].shards = Partition::even(bytes / element_size, owners, layout.alignment / element_size);
  }
  for (size_t index = 0; index < slots.size(); ++index) {
    Bucket& bucket = buckets[slots[index].bucket];
    bucket.slots.push_back(index);
    slots[index].shards = shards_within(bucket.shards, slots[index]);
  }
  return buckets;
}

at::Tensor Slot::own_part_of(const at::Tensor& own, const Bucket& home, int rank) const {
  const int64_t first = std::clamp<int64_t>(offset - home.shards.start(rank), 0, own.numel());
  return own.narrow(0, first, shards.length(rank));
}

Buckets::Buckets(const World& world, const std::vector<NamedTensor>& parameters, const DataParallelOptions& options,
                 const BucketLayout& layout)
    : owners(world, options.shard_within_node),
      shards_gradients(world.size() > 1 && options.sharding >= Sharding::Gradients) {
  size_t held = 0;
  for (const auto& [name, tensor] : parameters) {
    slots.push_back({.name = name, .parameter = tensor});
    held += tensor.nbytes();
  }
  // Less than two buckets' worth stays in the cache if it stays in place.
  spares_gradients =
      layout.tries_shared_memory && world.size() == 1 && std::cmp_greater_equal(held / 2, options.bucket_bytes);
  buckets = cut_buckets(slots, spares_gradients ? 1 : options.bucket_bytes, layout, owners.size());

  if (shards_parameters(world, options)) {
    parameter_shards = shard_buckets(world, owners, buckets, slots, options, world.device(), ShardedUse::Training);
  } else {
    allocate_replicas(*this, world, layout.tries_shared_memory && !shards_gradients);
    for (const Slot& slot : slots) {
      const std::vector<int64_t> strides = strides_for(slot.parameter, options.channels_last);
      slot.parameter.set_data(alias(buckets[slot.bucket].parameters, slot, strides).copy_(slot.parameter.detach()));
    }
  }

  for (size_t index = 0; index < buckets.size(); ++index) {
    Bucket& bucket = buckets[index];
    bucket.own_gradients = shards_gradients ? at::zeros(bucket.own_parameters.sizes(), bucket.own_parameters.options())
                                            : part_of(bucket.gradients, bucket.shards, owners.rank());
    set_gradients(index, bucket.gradients);
  }
  for (Slot& slot : slots) {
    const Bucket& bucket = buckets[slot.bucket];
    slot.own_parameter = slot.own_part_of(bucket.own_parameters, bucket, owners.rank());
    slot.own_gradient = slot.own_part_of(bucket.own_gradients, bucket, owners.rank());
  }
}

void Buckets::set_gradients(size_t bucket, const at::Tensor& block) {
  buckets[bucket].gradients = block;
  for (const size_t index : buckets[bucket].slots) {
    Slot& slot = slots[index];
    const at::Tensor& like = slot.gradient.defined() ? slot.gradient : slot.parameter;
    slot.gradient = block.defined() ? alias(block, slot, like.strides())
                                    : at::empty_strided(like.sizes(), like.strides(), like.options().device(at::kMeta));
  }
}

}  // namespace lockstep::detail
