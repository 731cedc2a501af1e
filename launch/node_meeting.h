#pragma once

#include <map>
#include <optional>
#include <vector>

#include <lockstep/distributed/watchdog/channel.h>
#include <lockstep/launch/options.h>
#include <lockstep/launch/other_nodes.h>
#include <lockstep/launch/placement.h>

namespace lockstep::launch {

/// The launchers of one attempt at a job with a fixed number of nodes.
struct NodeMeeting final : OtherNodes {
  Placement placement;

  /// By node: all the others on node 0, and node 0's elsewhere.
  std::map<int, detail::Channel> launchers;

  std::optional<Failure> failure_elsewhere() override;
  void announce(const std::optional<Failure>& failure) override;
  void announce_success() override;

  /// Whether, as far as this one has heard, another node has succeeded and left. There can then be no other attempt.
  [[nodiscard]] bool has_finished_node();

 private:
  /// Also takes note of a node that has succeeded.
  std::optional<std::string> receive_from(detail::Channel& channel);
  void send_last_line(const std::string& line);

  std::vector<detail::Channel> told_;  ///< Their own last lines may have crossed this one's.
  bool has_finished_node_ = false;
};

/// Waits for the launchers of all nodes, which may start different numbers of ranks. Meeting before each attempt also
/// makes sure that no rank of the last one is left anywhere.
///
/// Without a node rank, the launcher that can listen at the master address is node 0, and it numbers the others. One
/// that had an `earlier_node_rank`, in the attempt before, keeps its role.
NodeMeeting meet_nodes(const Options& options, std::optional<int> earlier_node_rank);

}  // namespace lockstep::launch
