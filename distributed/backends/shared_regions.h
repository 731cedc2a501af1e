#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include <lockstep/distributed/backends/network.h>

namespace lockstep::detail {

/// One zeroed, page-aligned region of memory for each rank of a node, all mapped by every one of them.
struct SharedRegions {
  std::vector<std::shared_ptr<std::byte>> by_rank;  ///< Empty if any rank could not take part.
  std::string obstacle;                             ///< Why not, if so. The same on all ranks.
};

/// A collective among `ranks`, which share a node. The memory has no name in any file system, so it does not count
/// against /dev/shm, and the kernel frees it however the processes end.
SharedRegions share_regions(Collectives& ranks, size_t bytes);

/// A collective that returns the first non-empty `obstacle` of any rank.
std::string agree_on_obstacle(const Peers& peers, const std::string& obstacle);

}  // namespace lockstep::detail
