#pragma once

#include <memory>
#include <vector>

#include <lockstep/distributed/collectives/group.h>
#include <lockstep/distributed/world.h>

namespace lockstep::detail {

/// Zeroed host memory of one size for each rank of a group, which all of them can address.
struct SharedAllocation {
  std::vector<std::shared_ptr<std::byte>> by_rank;
  std::vector<int> members;
  int64_t serial;  ///< Tells apart the allocations of groups with these members.
};

/// A collective. Null unless all the ranks are in one shared-memory stage. If that should have worked but failed, rank
/// 0 warns with `consequence` and the reason.
std::shared_ptr<const SharedAllocation> allocate_shared(const World& world, const Call& call, int64_t bytes,
                                                        const char* consequence);

/// A contiguous tensor at `start`, in this rank's memory of `allocation`, which it keeps alive.
at::Tensor shared_tensor(std::shared_ptr<const SharedAllocation> allocation, std::byte* start, at::IntArrayRef shape,
                         at::ScalarType type);

/// The all-reduce of a contiguous CPU tensor. If every rank's is a `shared_tensor` of one allocation, or a view of one,
/// each rank combines its part of them all where they lie.
void all_reduce_on_host(Group& group, const Call& call, const at::Tensor& tensor);

}  // namespace lockstep::detail
