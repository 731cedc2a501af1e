#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <lockstep/core/exit_status.h>
#include <lockstep/launch/placement.h>
#include <lockstep/launch/signal_queue.h>

namespace lockstep::launch {

struct Failure {
  std::string report;
  bool is_loss = false;  ///< Whether the job has lost a node, which its ranks may not have noticed.
};

/// The other nodes' launchers, while the ranks run. Before the ranks have met, they cannot tell each other anything.
class OtherNodes {
 public:
  virtual ~OtherNodes() = default;

  /// The next news of a failure on another node.
  virtual std::optional<Failure> failure_elsewhere() = 0;

  virtual void announce(const Failure& failure) = 0;
  virtual void announce_leaving() {}

  /// Whether the ranks should save and end, so that another node can join.
  [[nodiscard]] virtual bool wants_resize() const { return false; }
};

constexpr bool is_failure(int status) {
  return status != kExitSuccess && status != kExitStopped;
}

/// What a node's own ranks did, from the least telling to the most. A rank that ends because of another does nothing.
enum class Fault : uint8_t { None, Froze, Threw, Crashed };

/// How one node's part in an attempt ended.
struct Ending {
  int status = kExitSuccess;
  Fault fault = Fault::None;
  bool is_final = false;  ///< Whether the node cannot run another attempt: it has finished, or its command is wrong.
  bool was_asked_to_stop = false;
  bool has_asked_for_resize = false;
  bool has_progressed = false;  ///< Whether rank 0 of an elastic job has said that the ranks trained and saved.

  /// The launcher's own, if the job ends here and the rest of it has `others_status`.
  [[nodiscard]] int exit_status(int others_status) const {
    if (status != kExitSuccess || is_final) return status;
    return is_failure(others_status) ? kExitFailure : others_status;
  }
};

/// Starts this node's ranks, passes on signals, ends the ranks after a failure, and returns when nothing is left.
Ending supervise(const Options& options, const Placement& placement, const SignalQueue& signals, OtherNodes& others);

}  // namespace lockstep::launch
