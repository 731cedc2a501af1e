#pragma once

#include <map>
#include <optional>
#include <string>

#include <lockstep/core/file.h>
#include <lockstep/distributed/watchdog/channel.h>
#include <lockstep/launch/options.h>

namespace lockstep::launch {

struct Failure {
  std::string report;
  bool is_final = false;  ///< Whether the launcher that met it leaves, so that no node should wait for another attempt.
};

/// This node's place in one attempt at a job.
struct Placement {
  int first_rank = 0;
  int world_size = 1;
  int store_port = 0;
  int node_rank = 0;

  /// On node 0, keeps other programs from taking the port before rank 0 listens on it.
  detail::Descriptor reservation;

  /// The other launchers, by node: all of them on node 0, and node 0's elsewhere.
  std::map<int, detail::Channel> launchers;

  /// The first news of a failure on another node. Before the ranks have met, they cannot tell each other.
  std::optional<Failure> failure_elsewhere();

  /// Tells the other launchers of a failure, or, with none, that this node's part has ended well.
  void announce(const std::optional<Failure>& failure);
};

/// Waits for the launchers of all nodes, which may start different numbers of ranks. Meeting before each attempt also
/// makes sure that no rank of the last one is left anywhere.
///
/// Without a node rank, the launcher that can listen at the master address is node 0, and it numbers the others. One
/// that had an `earlier_node_rank`, in the attempt before, keeps its role.
Placement meet_nodes(const Options& options, std::optional<int> earlier_node_rank);

}  // namespace lockstep::launch
