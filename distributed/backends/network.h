#pragma once

#include <memory>
#include <vector>

#include <lockstep/distributed/backends/collectives.h>
#include <lockstep/distributed/backends/link.h>

namespace lockstep::detail {

/// Collectives among the job's ranks `members`, of which this is number `rank`, as direct exchanges over a back end.
///
/// Each part of a reduction travels once, to its owner, who combines the parts in rank order. So every back end
/// gives the same bits for every type, and a reduce-scatter costs half an all-reduce. A group of one needs no link.
std::unique_ptr<Collectives> make_network_collectives(std::shared_ptr<Link> link, std::vector<int> members, int rank,
                                                      int tag);

}  // namespace lockstep::detail
