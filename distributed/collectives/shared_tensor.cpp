#include <lockstep/distributed/collectives/shared_tensor.h>

#include <atomic>

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <lockstep/core/log.h>
#include <lockstep/core/tensor_text.h>
#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep {
namespace detail {
namespace {

using AllocationShare = std::shared_ptr<const SharedAllocation>;

/// A storage with this deleter has an AllocationShare as its context.
void release_share(void* share) {
  delete static_cast<AllocationShare*>(share);
}

const SharedAllocation* allocation_of(const at::Tensor& tensor, const Group& group) {
  const auto* share = tensor.storage().data_ptr().cast_context<AllocationShare>(&release_share);
  return share != nullptr && (*share)->members == group.members() ? share->get() : nullptr;
}

/// Where a rank's tensor lies. A serial of 0 is private memory.
struct SharedPlace {
  int64_t serial = 0;
  int64_t offset = 0;
};

void reduce_own_part(const Group& group, const SharedAllocation& allocation, const Buffer& whole, Reduction reduction) {
  const Partition parts = Partition::even(whole.count, group.size(), kCacheLine / whole.element_size());
  const Buffer own = parts.part_of(whole, group.rank());
  std::vector<const std::byte*> sources;
  std::vector<std::byte*> copies;
  for (int rank = 0; rank < group.size(); ++rank) {
    std::byte* const part =
        allocation.by_rank[rank].get() + group.attached_value<SharedPlace>(rank).offset + (own.data - whole.data);
    sources.push_back(part);
    if (rank != group.rank()) copies.push_back(part);
  }
  reduce_into(own, sources, reduction, copies);
}

}  // namespace

AllocationShare allocate_shared(const World& world, const Call& call, int64_t bytes, const char* consequence) {
  SharedRegions regions =
      Dispatch::run(world, Plan{call, [&](Group& group, const Call& checked) { return group.share(checked, bytes); }});
  if (!regions.obstacle.empty() && world.rank() == 0) log::warning(consequence, ": ", regions.obstacle);
  if (regions.by_rank.empty()) return nullptr;
  static std::atomic<int64_t> latest_serial = 0;
  const int64_t serial = world.broadcast(++latest_serial);
  return std::make_shared<SharedAllocation>(
      SharedAllocation{std::move(regions.by_rank), Dispatch::group(world).members(), serial});
}

at::Tensor shared_tensor(AllocationShare allocation, std::byte* start, at::IntArrayRef shape, at::ScalarType type) {
  return at::for_blob(start, shape)
      .context(new AllocationShare(std::move(allocation)), &release_share)
      .options(at::TensorOptions(type))
      .make_tensor();
}

void all_reduce_on_host(Group& group, const Call& call, const at::Tensor& tensor) {
  const Buffer buffer = buffer_of(tensor);
  if (buffer.bytes() <= Attachment::kMostBytes || !group.uses_shared_memory() || group.layout().node_count() > 1)
    return group.all_reduce(call, buffer);
  const SharedAllocation* allocation = allocation_of(tensor, group);
  SharedPlace own;
  if (allocation != nullptr) own = {allocation->serial, buffer.data - allocation->by_rank[group.rank()].get()};

  // Past the check every rank has finished writing its tensor, and past the barrier every part has its result.
  group.checked_call(call, Buffer::of_bytes(&own, sizeof(own)), [&](Collectives& ranks) {
    const Reduction reduction{call.reduce_op, group.size()};
    bool all_share = allocation != nullptr;
    for (int rank = 0; all_share && rank < group.size(); ++rank) {
      all_share = group.attached_value<SharedPlace>(rank).serial == own.serial;
    }
    if (!all_share) return ranks.all_reduce(buffer, reduction);
    reduce_own_part(group, *allocation, buffer, reduction);
    ranks.barrier();
  });
}

}  // namespace detail

at::Tensor World::allocate(at::IntArrayRef shape, at::ScalarType type) const {
  auto bytes = static_cast<int64_t>(c10::elementSize(type));
  for (const int64_t length : shape) {
    if (length < 0 || __builtin_mul_overflow(bytes, length, &bytes)) {
      detail::fail("cannot allocate ", detail::describe(type, shape), ", whose size is negative or too large");
    }
  }
  const detail::Call call = detail::Call{.label = detail::Label("allocate")}.on(type, {shape.data(), shape.size()});
  if (!device().is_cpu()) {
    detail::Dispatch::checked_call(*this, call, [](detail::Collectives& /*ranks*/) {});
  } else if (auto allocation = detail::allocate_shared(*this, call, bytes, "a tensor is not in shared memory")) {
    std::byte* const start = allocation->by_rank[rank()].get();
    return detail::shared_tensor(std::move(allocation), start, shape, type);
  }
  return at::zeros(shape, at::device(device()).dtype(type));
}

}  // namespace lockstep
