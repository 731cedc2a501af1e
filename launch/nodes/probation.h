#pragma once

#include <vector>

#include <lockstep/launch/nodes/roster.h>

namespace lockstep::launch {

/// A node is on probation until the job has trained and saved with it. It may lack the data, have another kind of
/// processor, or belong to another experiment, and none of that may end a job that can do without it.
class Probation {
 public:
  Probation(const Options& options, Roster& roster) : options_(options), roster_(roster) {}

  /// The members of the next attempt, which may be the job's first, in order. The other ready ones wait as spares.
  std::vector<Node*> choose_nodes(bool is_first);

  // These follow an attempt. Two return whether they found a node to blame, so that the job needs no restart.
  bool turn_away_wrong_commands();
  void note_progress();
  bool blame_new_nodes(Fault own_fault);

 private:
  [[nodiscard]] bool can_spare_a_node() const;

  const Options& options_;
  Roster& roster_;
  bool has_ever_progressed_ = false;
  bool may_try_doubted_ = false;
};

}  // namespace lockstep::launch
