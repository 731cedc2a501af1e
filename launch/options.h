#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/distributed/startup/secret.h>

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

struct Options {
  int ranks = 1;  ///< On this node.
  int nodes = 1;  ///< The most, in an elastic job.
  int least_nodes = 1;
  JobRules rules = kFixedJob;
  std::optional<int> node_rank = 0;  ///< Empty if the nodes are numbered when they meet.
  std::string job_name;              ///< Nodes that differ in it do not meet.
  std::string master_address;
  int master_port = 0;
  std::optional<bool> is_host;  ///< Whether this node is the endpoint. Empty if its addresses are to tell.
  std::optional<detail::Secret> secret;
  std::string secret_origin = "which has none";  ///< For messages.
  int max_restarts = 0;
  std::filesystem::path log_folder;
  bool bind = true;
  double join_timeout = 600;
  double stop_timeout = 60;
  double node_timeout = 10;
  double last_call = 5;
  std::vector<std::string> command;

  [[nodiscard]] bool is_elastic() const { return least_nodes < nodes; }
};

/// Parses the arguments of `lockstep launch`, of which `argv[0]` is the word "launch", and torchrun's PET_ variables.
/// Returns nothing if it has printed the help, and throws an Error for a mistake.
std::optional<Options> parse_options(int argc, const char* const* argv);

inline constexpr int kMostRanks = 4096;

/// What --nproc-per-node stands for here: a number, "gpu", "cpu" for the cores that this process may use, or "auto" for
/// the GPUs if there are any. Throws for anything else.
int count_ranks(const std::string& choice);

/// In the user's folder of settings. Throws if there is no home folder.
std::filesystem::path secret_file();

/// Makes the file if there is none. Launchers that do so at once, in a shared home, all get the same secret.
detail::Secret read_or_make_secret(const std::filesystem::path& file);

}  // namespace lockstep::launch
