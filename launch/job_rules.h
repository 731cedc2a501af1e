#pragma once

namespace lockstep::launch {

/// All that the launchers of an elastic job do differently from those of a job with a fixed number of nodes.
struct JobRules {
  bool tells_of_nodes;      ///< Whether the launchers say which job they join, and with how many nodes it starts.
  bool stays_open;          ///< Whether node 0 listens for nodes while ranks run. If not, its port is free then.
  bool drops_silent_nodes;  ///< While ranks run. If not, the ranks' own timeout judges a silence.

  /// Whether the job goes on when a node comes or goes, and counts as stopped when it cannot. If not, a loss is a
  /// failure like any other, and a node leaves as soon as its ranks have ended without one.
  bool outlasts_changes;
};

inline constexpr JobRules kFixedJob{};
inline constexpr JobRules kElasticJob{true, true, true, true};

}  // namespace lockstep::launch
