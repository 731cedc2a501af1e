#include <lockstep/launch/options.h>

#include <iostream>

#include <CLI/CLI.hpp>

#include <lockstep/core/error.h>
#include <lockstep/distributed/startup/sockets.h>

namespace lockstep::launch {

using detail::fail;

namespace {

constexpr int kMostRanks = 4096;
constexpr int kDefaultPort = 29500;
constexpr double kLongestTimeout = 1e7;

struct Help final : CLI::Formatter {
  std::string make_usage(const CLI::App* /*app*/, std::string /*name*/) const override {
    return "Usage: lockstep launch [OPTIONS] PROGRAM [ARGS...]\n";
  }
};

void complete(Options& options) {
  if (!options.command.empty() && options.command.front() == "--") options.command.erase(options.command.begin());
  if (options.command.empty()) fail("no program was given. Use: lockstep launch -n N PROGRAM ARGS...");
  if (options.command.front().starts_with('-'))
    fail("there is no flag ", quote(options.command.front()), ". --help lists the flags");
  if (options.node_rank >= options.nodes)
    fail("--node-rank is ", options.node_rank, ", but must be below --nnodes, which is ", options.nodes);
  if (options.nodes == 1) {
    options.master_address = detail::kLoopback;
    return;
  }
  if (options.master_address.empty()) fail("a job on several nodes needs --master-addr, the address of node 0");
  if (options.master_port == 0) options.master_port = kDefaultPort;
}

}  // namespace

std::optional<Options> parse_options(int argc, const char* const* argv) {
  Options options;
  std::string bind = "cores";
  CLI::App app("Starts this node's ranks of a job, and ends them all if one fails.", "lockstep launch");
  app.formatter(std::make_shared<Help>())->prefix_command();
  app.option_defaults()->always_capture_default()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.add_option("-n,--nproc-per-node,--nproc_per_node", options.ranks, "Ranks on this node")
      ->check(CLI::Range(1, kMostRanks));
  app.add_option("--nnodes", options.nodes, "Nodes in the job, each with its own lockstep launch")
      ->check(CLI::Range(1, kMostRanks));
  app.add_option("--node-rank,--node_rank", options.node_rank, "This node's number, from 0")
      ->check(CLI::Range(0, kMostRanks));
  app.add_option("--master-addr,--master_addr", options.master_address, "The address of node 0, for several nodes");
  app.add_option("--master-port,--master_port", options.master_port,
                 "Its port. 0 means a free one, or 29500 for several nodes")
      ->check(CLI::Range(0, 65535));
  app.add_option("--max-restarts,--max_restarts", options.max_restarts, "How often to start a failed job again")
      ->check(CLI::Range(0, INT32_MAX));
  app.add_option("--log-dir,--log_dir", options.log_folder, "Also append each rank's output to rank-N.log there");
  app.add_option("--bind", bind, "Give each rank its own cores, if there are enough")
      ->check(CLI::IsMember({"cores", "none"}));
  app.add_option("--join-timeout", options.join_timeout, "Seconds to wait for the other nodes")
      ->check(CLI::Range(0.1, kLongestTimeout));
  app.add_option("--stop-timeout", options.stop_timeout, "Seconds that ranks have to save after SIGTERM or Ctrl-C")
      ->check(CLI::Range(0.0, kLongestTimeout));
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    std::cout << app.help();
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    fail(printable(error.what()), ". --help lists the flags");
  }
  options.bind = bind == "cores";
  options.command = app.remaining();
  complete(options);
  return options;
}

}  // namespace lockstep::launch
