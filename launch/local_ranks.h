#pragma once

#include <optional>
#include <string>
#include <vector>

#include <lockstep/launch/placement.h>
#include <lockstep/launch/process.h>
#include <lockstep/launch/relay.h>

namespace lockstep::launch {

/// The processes of this node's ranks in one attempt. Nothing that they start outlives it.
class LocalRanks {
 public:
  struct Exit {
    int status;
    std::string report;
  };

  LocalRanks(const Options& options, const Placement& placement);
  ~LocalRanks() { kill_strays(earlier_children_); }

  [[nodiscard]] std::vector<int> running() const;
  void send(int signal) const;

  /// Waits a moment for output, or for `descriptor`. Ranks whose output nobody reads wait, as without a launcher.
  void relay_output(int descriptor);

  /// The next rank that has ended, once all its output is passed on.
  std::optional<Exit> reap();

 private:
  struct Rank {
    int number;
    pid_t process;  ///< 0 once it has ended.
    Relay output;
    Relay errors;
  };

  Guardian guardian_;  ///< If the constructor throws, it kills the ranks started so far.
  std::vector<pid_t> earlier_children_ = own_children();
  std::vector<Rank> ranks_;
};

}  // namespace lockstep::launch
