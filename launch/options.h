#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/distributed/startup/secret.h>
#include <lockstep/launch/job_rules.h>

namespace lockstep::launch {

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

}  // namespace lockstep::launch
