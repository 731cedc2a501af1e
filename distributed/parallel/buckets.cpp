#include <lockstep/distributed/parallel/buckets.h>

#include <map>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <lockstep/core/log.h>
#include <lockstep/distributed/dispatch.h>

namespace lockstep::detail {
namespace {

/// Slots and parts start on cache lines, so that vector loads are aligned and no two ranks write to one line.
constexpr int64_t kAlignment = 64;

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
at::Tensor alias(const at::Tensor& flat, int64_t offset, at::IntArrayRef sizes, at::IntArrayRef strides) {
  return at::from_blob(
      buffer_of(flat).slice(offset, 0).data, sizes, strides, [flat](void* /*data*/) {}, flat.options());
}

std::vector<Extent> assign_slots(std::vector<Slot>& slots, int64_t bucket_bytes) {
  std::vector<Extent> extents;
  std::map<at::ScalarType, size_t> filling;
  for (size_t index = slots.size(); index-- > 0;) {
    Slot& slot = slots[index];
    const at::ScalarType type = slot.parameter.scalar_type();
    if (!filling.contains(type) || extents[filling[type]].bytes >= bucket_bytes) {
      filling[type] = extents.size();
      extents.push_back({type});
    }
    slot.bucket = filling[type];
    int64_t& bytes = extents[slot.bucket].bytes;
    slot.offset = bytes / slot.parameter.element_size();
    bytes += std::max<int64_t>(1, (static_cast<int64_t>(slot.parameter.nbytes()) + kAlignment - 1) / kAlignment) *
             kAlignment;
  }
  return extents;
}

/// Each rank's zeroed memory if they can share it, and otherwise this rank's alone.
std::vector<std::shared_ptr<std::byte>> allocate(const World& world, int64_t bytes) {
  SharedRegions regions =
      Dispatch::run(world, Plan{Call{.label = Label("DataParallel's buckets")},
                                [&](Group& group, const Call& call) { return group.share(call, bytes); }});
  if (!regions.by_rank.empty()) return std::move(regions.by_rank);
  if (!regions.obstacle.empty() && world.rank() == 0) {
    log::warning("the model is not in shared memory, so its steps are slower: ", regions.obstacle);
  }
  const at::Tensor memory = at::zeros({bytes}, at::kByte);
  return {std::shared_ptr<std::byte>(buffer_of(memory).data, [memory](std::byte* /*data*/) {})};
}

}  // namespace

Buckets::Buckets(const World& world, const std::vector<NamedTensor>& parameters, const DataParallelOptions& options) {
  for (const auto& [name, tensor] : parameters) slots.push_back({.name = name, .parameter = tensor});
  const std::vector<Extent> extents = assign_slots(slots, options.bucket_bytes);
  int64_t total = 0;
  for (const Extent& extent : extents) total += extent.bytes;

  const auto regions = allocate(world, 2 * total);
  shared = std::ssize(regions) == world.size();
  std::byte* const own = regions[shared ? world.rank() : 0].get();
  int64_t start = 0;
  for (const auto& [type, bytes] : extents) {
    const auto element_size = static_cast<int64_t>(c10::elementSize(type));
    const auto flat = [&](int64_t at) {
      return at::from_blob(own + at, {bytes / element_size}, [regions](void* /*data*/) {}, type);
    };
    Bucket& bucket = buckets.emplace_back(flat(start), flat(total + start));
    bucket.parts = Partition::even(bytes / element_size, world.size(), kAlignment / element_size);
    for (int rank = 0; shared && rank < world.size(); ++rank) {
      bucket.parameters_by_rank.push_back(regions[rank].get() + start);
      bucket.gradients_by_rank.push_back(regions[rank].get() + total + start);
    }
    start += bytes;
  }

  for (size_t index = 0; index < slots.size(); ++index) {
    Slot& slot = slots[index];
    Bucket& bucket = buckets[slot.bucket];
    bucket.slots.push_back(index);
    const std::vector<int64_t> strides = strides_for(slot.parameter, options.channels_last);
    slot.gradient = alias(bucket.gradients, slot.offset, slot.parameter.sizes(), strides);
    slot.parameter.set_data(
        alias(bucket.parameters, slot.offset, slot.parameter.sizes(), strides).copy_(slot.parameter.detach()));

    const int64_t part_start = bucket.parts.start(world.rank());
    slot.owned_start = std::max(slot.offset, part_start);
    const int64_t owned_end =
        std::min(slot.offset + slot.parameter.numel(), part_start + bucket.parts.length(world.rank()));
    slot.owned_length = std::max<int64_t>(0, owned_end - slot.owned_start);
  }
}

}  // namespace lockstep::detail
