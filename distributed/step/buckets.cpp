#include <lockstep/distributed/step/buckets.h>

#include <functional>
#include <map>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

#include <lockstep/distributed/backends/tensor_collectives.h>
#include <lockstep/distributed/collectives/shared_tensor.h>

namespace lockstep::detail {
namespace {

int64_t round_up(int64_t value, int64_t unit) {
  return (value + unit - 1) / unit * unit;
}

struct Extent {
  at::ScalarType type;
  int64_t bytes = 0;
};

std::vector<int64_t> strides_for(const at::Tensor& parameter, bool channels_last) {
  if (channels_last && parameter.dim() == 4) return c10::get_channels_last_strides_2d(parameter.sizes());
  if (channels_last && parameter.dim() == 5) return c10::get_channels_last_strides_3d(parameter.sizes());
  return parameter.is_non_overlapping_and_dense() ? parameter.strides().vec() : parameter.contiguous().strides().vec();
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

std::vector<Extent> assign_slots(std::vector<Slot>& slots, int64_t bucket_bytes, int64_t alignment) {
  std::vector<Extent> extents;
  std::map<at::ScalarType, size_t> filling;
  for (size_t index = slots.size(); index-- > 0;) {
    Slot& slot = slots[index];
    const at::ScalarType type = c10::toRealValueType(slot.parameter.scalar_type());
    if (!filling.contains(type) || extents[filling[type]].bytes >= bucket_bytes) {
      filling[type] = extents.size();
      extents.push_back({type});
    }
    slot.bucket = filling[type];
    int64_t& bytes = extents[slot.bucket].bytes;
    slot.offset = bytes / static_cast<int64_t>(c10::elementSize(type));
    slot.length = static_cast<int64_t>(slot.parameter.nbytes() / c10::elementSize(type));
    bytes += round_up(std::max<int64_t>(1, static_cast<int64_t>(slot.parameter.nbytes())), alignment);
  }
  return extents;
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

Buckets::Buckets(const World& world, const std::vector<NamedTensor>& parameters, const DataParallelOptions& options,
                 const BucketLayout& layout) {
  size_t held = 0;
  for (const auto& [name, tensor] : parameters) {
    slots.push_back({.name = name, .parameter = tensor});
    held += tensor.nbytes();
  }
  // Less than two buckets' worth stays in the cache if it stays in place.
  spares_gradients =
      layout.tries_shared_memory && world.size() == 1 && std::cmp_greater_equal(held / 2, options.bucket_bytes);
  const int64_t alignment = layout.alignment;
  std::vector<Extent> extents = assign_slots(slots, spares_gradients ? 1 : options.bucket_bytes, alignment);
  int64_t total = 0;
  for (Extent& extent : extents) {
    if (layout.equal_shards) extent.bytes = round_up(extent.bytes, alignment * world.size());
    total += extent.bytes;
  }

  const FlatMemory memory = allocate_flat(world, spares_gradients ? total : 2 * total, layout.tries_shared_memory);
  is_shared = !memory.by_rank.empty();
  int64_t start = 0;
  for (const auto& [type, bytes] : extents) {
    const auto element_size = static_cast<int64_t>(c10::elementSize(type));
    const int64_t count = bytes / element_size;
    Bucket& bucket = buckets.emplace_back(
        Bucket{memory.part(start, count, type),
               spares_gradients ? at::empty({count}, type) : memory.part(total + start, count, type)});
    bucket.shards = Partition::even(count, world.size(), alignment / element_size);
    for (std::byte* const region : memory.by_rank) {
      bucket.parameters_by_rank.push_back(region + start);
      bucket.gradients_by_rank.push_back(spares_gradients ? buffer_of(bucket.gradients).data : region + total + start);
    }
    start += bytes;
  }

  for (size_t index = 0; index < slots.size(); ++index) {
    Slot& slot = slots[index];
    Bucket& bucket = buckets[slot.bucket];
    bucket.slots.push_back(index);
    const std::vector<int64_t> strides = strides_for(slot.parameter, options.channels_last);
    slot.gradient = alias(bucket.gradients, slot, strides);
    slot.parameter.set_data(alias(bucket.parameters, slot, strides).copy_(slot.parameter.detach()));

    slot.shards = shards_within(bucket.shards, slot);
    slot.own_parameter = part_of(slot.part_of(bucket.parameters), slot.shards, world.rank());
    slot.own_gradient = part_of(slot.part_of(bucket.gradients), slot.shards, world.rank());
  }
}

}  // namespace lockstep::detail
