#pragma once

#include <functional>
#include <memory>

#include <lockstep/distributed/backends/shared_memory.h>
#include <lockstep/distributed/collectives/layout.h>

namespace lockstep::detail {

/// Collectives over the network among some of a group's ranks, this one included.
using OverNetwork = std::function<std::unique_ptr<Collectives>(const std::vector<int>& ranks)>;

/// Collectives that combine within each node first, so that a node sends its data across the network once. The data is
/// cut into rails, as many as the largest node has ranks, and each rail joins one rank of every node. Nodes may hold
/// any numbers of ranks, in any order.
///
/// `everyone` is over the network, and `node` has this node's ranks. Both must outlive the result.
std::unique_ptr<Collectives> make_two_level_collectives(Collectives& everyone, NodeCollectives& node, Layout layout,
                                                        const OverNetwork& over_network);

}  // namespace lockstep::detail
