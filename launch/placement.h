#pragma once

#include <optional>
#include <string>

#include <lockstep/core/file.h>

namespace lockstep::launch {

struct Failure {
  std::string report;
  bool is_final = false;  ///< Whether the launcher that met it leaves, so that no node should wait for another attempt.
  bool is_loss = false;   ///< Whether an elastic job has lost a node, which its ranks may not have noticed.
};

/// The other nodes' launchers, while the ranks run.
class OtherNodes {
 public:
  virtual ~OtherNodes() = default;

  /// The first news of a failure on another node. Before the ranks have met, they cannot tell each other.
  virtual std::optional<Failure> failure_elsewhere() = 0;

  /// Tells them of a failure, or, with none, that this node's ranks have ended.
  virtual void announce(const std::optional<Failure>& failure) = 0;

  // For elastic jobs.

  /// Tells them that this node has been asked to stop.
  virtual void announce_leaving() {}

  /// Whether the ranks should save and end, so that another node can join.
  [[nodiscard]] virtual bool wants_resize() const { return false; }
};

/// This node's place in one attempt at a job.
struct Placement {
  int first_rank = 0;
  int world_size = 1;
  int store_port = 0;
  int node_rank = 0;

  /// On node 0, keeps other programs from taking the port before rank 0 listens on it.
  detail::Descriptor reservation;
};

}  // namespace lockstep::launch
