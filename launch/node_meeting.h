#pragma once

#include <lockstep/core/file.h>
#include <lockstep/launch/options.h>

namespace lockstep::launch {

/// This node's place in one attempt at a job.
struct Placement {
  int first_rank = 0;
  int world_size = 1;
  int store_port = 0;

  /// On node 0, keeps other programs from taking the port before rank 0 listens on it.
  detail::Descriptor reservation;
};

/// Waits for the launchers of all nodes, which may start different numbers of ranks. Meeting before each attempt also
/// makes sure that no rank of the last one is left anywhere.
Placement meet_nodes(const Options& options);

}  // namespace lockstep::launch
