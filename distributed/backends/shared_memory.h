#pragma once

#include <memory>
#include <vector>

#include <lockstep/distributed/backends/collectives.h>
#include <lockstep/distributed/watchdog/health.h>

namespace lockstep::detail {

/// The size of each rank's region for `make_shared_memory_collectives`.
extern const size_t kStageRegionBytes;

/// Collectives among the ranks of one node, through their zeroed `regions`. Reductions combine in rank order.
std::unique_ptr<Collectives> make_shared_memory_collectives(std::shared_ptr<Health> health,
                                                            std::vector<std::shared_ptr<std::byte>> regions, int rank,
                                                            bool has_own_core);

}  // namespace lockstep::detail
