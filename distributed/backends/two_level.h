#pragma once

#include <memory>

#include <lockstep/distributed/backends/collectives.h>
#include <lockstep/distributed/collectives/layout.h>

namespace lockstep::detail {

struct Levels {
  std::unique_ptr<Collectives> everyone;  ///< Over the network.
  std::unique_ptr<Collectives> node;      ///< This node's ranks, in shared memory.
  std::unique_ptr<Collectives> leaders;   ///< The first rank of each node, over the network. Null on the others.
};

/// Collectives that combine within each node first, so that a node sends its data across the network once. Nodes may
/// hold any numbers of ranks, in any order.
std::unique_ptr<Collectives> make_two_level_collectives(Levels levels, Layout layout);

}  // namespace lockstep::detail
