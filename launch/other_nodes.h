#pragma once

#include <optional>
#include <string>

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

  /// Tells them, before that, that this node will not be there for another attempt, since its ranks have succeeded.
  virtual void announce_success() {}

  // For elastic jobs.

  /// Tells them that this node has been asked to stop.
  virtual void announce_leaving() {}

  /// Whether the ranks should save and end, so that another node can join.
  [[nodiscard]] virtual bool wants_resize() const { return false; }
};

}  // namespace lockstep::launch
