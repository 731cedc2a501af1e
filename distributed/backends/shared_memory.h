#pragma once

#include <memory>
#include <vector>

#include <lockstep/distributed/backends/collectives.h>
#include <lockstep/distributed/watchdog/health.h>

namespace lockstep::detail {

/// Buffers of one type, taken one after another.
using Segments = std::vector<Buffer>;

class NodeCollectives : public Collectives {
 public:
  using Collectives::Collectives;

  // `reduce_scatter` and `all_gather`, for parts that are not contiguous.

  virtual void reduce_segments(const std::vector<Segments>& by_rank, Reduction reduction) = 0;
  virtual void share_segments(const std::vector<Segments>& by_rank) = 0;
};

/// The size of each rank's region for `make_shared_memory_collectives`.
extern const size_t kStageRegionBytes;

/// Collectives among the ranks of one node, through their zeroed `regions`. Reductions combine in rank order.
std::unique_ptr<NodeCollectives> make_shared_memory_collectives(std::shared_ptr<Health> health,
                                                                std::vector<std::shared_ptr<std::byte>> regions,
                                                                int rank, bool has_own_core);

}  // namespace lockstep::detail
