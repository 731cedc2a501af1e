#include <lockstep/launch/options.h>

#include <algorithm>
#include <iostream>

#include <CLI/CLI.hpp>

#include <lockstep/core/environment.h>
#include <lockstep/core/error.h>
#include <lockstep/distributed/startup/launch_info.h>
#include <lockstep/distributed/startup/sockets.h>

namespace lockstep::launch {

using detail::fail;
using detail::parse_integer;
using detail::process_variable;

namespace {

constexpr int kDefaultPort = 29500;
constexpr int kDefaultRendezvousPort = 29400;
constexpr int kLastPort = 65535;
constexpr double kLongestTimeout = 1e7;

struct Help final : CLI::Formatter {
  std::string make_usage(const CLI::App* /*app*/, std::string /*name*/) const override {
    return "Usage: lockstep launch [OPTIONS] PROGRAM [ARGS...]\n";
  }
};

/// The flags that say where the job's nodes are, as torchrun has them.
struct Cluster {
  std::string nodes;
  bool is_standalone = false;
  std::string endpoint;
  std::string backend = "static";
  std::string settings;
};

/// Kubeflow and others configure torchrun through PET_ variables. Each stands for a flag that was not given, except
/// that a command line for one node sets aside those about the others. Adds the names that it reads to `used`.
void read_variables(CLI::App& app, const Cluster& cluster, std::vector<std::string>& used) {
  std::vector<std::string> flags{"nproc_per_node", "max_restarts"};
  if (!cluster.is_standalone && cluster.nodes != "1") {
    flags.insert(flags.end(), {"nnodes", "node_rank", "master_addr", "master_port", "standalone", "rdzv_endpoint",
                               "rdzv_backend", "rdzv_id"});
  }
  for (const std::string& flag : flags) {
    std::string variable = "PET_" + flag;
    std::ranges::transform(variable, variable.begin(), [](unsigned char letter) { return std::toupper(letter); });
    CLI::Option* const option = app.get_option("--" + flag);
    const auto value = process_variable(variable);
    if (!value || option->count() > 0) continue;
    used.push_back(variable);
    option->add_result(*value)->run_callback();
  }
}

void take_node_range(const std::string& text, Options& options) {
  const std::vector<std::string> bounds = detail::split(text, ':');
  const auto least = parse_integer(bounds.front());
  const auto most = parse_integer(bounds.back());
  if (bounds.size() > 2 || !least || !most || *least < 1 || *least > *most || *most > kMostRanks) {
    fail("--nnodes must be a number from 1 to ", kMostRanks, ", or MIN:MAX, not ", quote(text));
  }
  options.least_nodes = static_cast<int>(*least);
  options.nodes = static_cast<int>(*most);
  options.rules = options.is_elastic() ? kElasticJob : kFixedJob;
}

/// Each of several launchers would otherwise start a job of its own, in silence and into the same folder.
void check_launcher_is_alone() {
  const auto number = [](const char* name) { return parse_integer(process_variable(name).value_or("")).value_or(0); };
  const auto check = [&](const char* name, int64_t most) {
    if (number(name) <= most) return;
    fail(name, " is ", number(name),
         ", so this launcher is one of several. For one job, give them --nnodes, --rdzv-backend c10d and "
         "--rdzv-endpoint. For a job each, give --standalone");
  };
  // The shell of 'srun --pty' is the first task, and the others run no launcher.
  const bool is_in_shell = process_variable("SLURM_PTY_PORT") && number("SLURM_PROCID") == 0;
  const int64_t own_tasks = is_in_shell ? std::max<int64_t>(1, number("SLURM_STEP_NUM_TASKS")) : 1;
  for (const char* name : {"SLURM_STEP_NUM_TASKS", "PMI_SIZE"}) check(name, own_tasks);
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "FLUX_JOB_SIZE"}) check(name, 1);
  if (process_variable("RANK")) check("WORLD_SIZE", 1);
  for (const char* name : detail::kForeignRankVariables) check(name, 0);
}

/// HOST, HOST:PORT or [IPV6]:PORT.
void take_endpoint(const Cluster& cluster, Options& options) {
  const std::string& text = cluster.endpoint;
  const size_t colon = text.ends_with(']') ? std::string::npos : text.rfind(':');
  std::string host = text.substr(0, colon);
  const bool is_bracketed = host.starts_with('[') && host.ends_with(']');
  if (is_bracketed) host = host.substr(1, host.size() - 2);
  const auto port = colon == std::string::npos ? 0 : parse_integer(text.substr(colon + 1));
  if (host.empty() || (!is_bracketed && host.find(':') != std::string::npos) || !port || *port < 0 ||
      *port > kLastPort) {
    fail("--rdzv-endpoint must be HOST or HOST:PORT, with an IPv6 address in brackets, not ", quote(text));
  }
  options.master_address = host;
  options.master_port = static_cast<int>(*port);
}

/// We have flags for the timeouts that torchrun's --rdzv-conf can also hold.
bool parse_is_host(const std::string& settings) {
  for (const char* yes : {"is_host=1", "is_host=true", "is_host=True"}) {
    if (settings == yes) return true;
  }
  for (const char* no : {"is_host=0", "is_host=false", "is_host=False"}) {
    if (settings == no) return false;
  }
  fail("--rdzv-conf must be is_host=1 or is_host=0, not ", quote(settings), ". --help lists the flags for timeouts");
}

/// An elastic job stays open to new nodes for as long as it runs, so beyond loopback it always has one.
void take_secret(Options& options) {
  options.secret = detail::Secret::given();
  if (options.secret) options.secret_origin = detail::concat("whose own is from ", detail::kSecretVariable);
  if (options.secret || !options.is_elastic() || detail::is_loopback(options.master_address)) return;
  try {
    options.secret = read_or_make_secret(secret_file());
    options.secret_origin = "whose own is in " + quote(secret_file().string());
  } catch (const Error& error) {
    fail("an elastic job needs a secret, and ", error.what(), ". Or give all nodes the same ", detail::kSecretVariable);
  }
}

void place_node(const Cluster& cluster, Options& options) {
  if (cluster.nodes.empty() && !cluster.is_standalone) check_launcher_is_alone();
  if (!cluster.nodes.empty()) take_node_range(cluster.nodes, options);
  if (cluster.is_standalone && options.nodes > 1) fail("--standalone is for one node, but --nnodes is ", options.nodes);
  if (!cluster.endpoint.empty()) take_endpoint(cluster, options);
  const bool numbers_nodes = cluster.backend == "c10d" || options.is_elastic();
  if (!numbers_nodes && options.node_rank >= options.nodes) {
    fail("--node-rank is ", options.node_rank.value_or(0), ", but must be below --nnodes, which is ", options.nodes);
  }
  if (!cluster.settings.empty()) options.is_host = parse_is_host(cluster.settings);
  if (options.is_host && !numbers_nodes) fail("--rdzv-conf is for --rdzv-backend c10d. Here --node-rank 0 is the host");
  if (options.nodes == 1) {
    options.node_rank = 0;
    options.master_address = detail::kLoopback;
    return;
  }
  if (options.master_address.empty()) {
    fail("a job on several nodes needs --master-addr or --rdzv-endpoint, the address of node 0");
  }
  if (options.master_port == 0) options.master_port = numbers_nodes ? kDefaultRendezvousPort : kDefaultPort;
  if (numbers_nodes) options.node_rank.reset();
}

std::vector<std::string> checked_command(std::vector<std::string> command) {
  if (!command.empty() && command.front() == "--") command.erase(command.begin());
  if (command.empty()) fail("no program was given. Use: lockstep launch -n N PROGRAM ARGS...");
  if (command.front().starts_with('-')) fail("there is no flag ", quote(command.front()), ". --help lists the flags");
  return command;
}

std::optional<Options> parse_flags(int argc, const char* const* argv, std::vector<std::string>& variables) {
  Options options;
  Cluster cluster;
  std::string ranks = "1";
  int node_rank = 0;
  std::string bind = "cores";
  CLI::App app("Starts this node's ranks of a job, and ends them all if one fails.", "lockstep launch");
  app.formatter(std::make_shared<Help>())->prefix_command();
  app.option_defaults()->always_capture_default()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.add_option("-n,--nproc-per-node,--nproc_per_node", ranks,
                 "Ranks on this node: a number, one for each gpu or cpu core, or auto for the GPUs if there are any");
  app.add_option("--nnodes", cluster.nodes,
                 "Nodes in the job, each with its own lockstep launch. With MIN:MAX they may come and go");
  app.add_option("--node-rank,--node_rank", node_rank, "This node's number, from 0")->check(CLI::Range(0, kMostRanks));
  app.add_flag("--standalone", cluster.is_standalone, "A job of this node alone, even among other launchers");
  app.add_option("--rdzv-endpoint,--rdzv_endpoint", cluster.endpoint, "HOST:PORT, in place of the next two");
  app.add_option("--master-addr,--master_addr", options.master_address, "The address of node 0, for several nodes");
  app.add_option("--master-port,--master_port", options.master_port,
                 "Its port. 0 means a free one, or 29500 for several nodes")
      ->check(CLI::Range(0, kLastPort));
  app.add_option("--rdzv-backend,--rdzv_backend", cluster.backend, "c10d numbers the nodes, in place of --node-rank")
      ->check(CLI::IsMember({"static", "c10d"}));
  app.add_option("--rdzv-id,--rdzv_id", options.job_name, "A name that all nodes of the job share");
  app.add_option("--rdzv-conf,--rdzv_conf", cluster.settings,
                 "is_host=1 if the endpoint leads to this node but is not its address, as behind NAT");
  app.add_option("--max-restarts,--max_restarts", options.max_restarts, "How often to start a failed job again")
      ->check(CLI::Range(0, INT32_MAX));
  app.add_option("--log-dir,--log_dir", options.log_folder, "Also append each rank's output to rank-N.log there");
  app.add_option("--bind", bind, "Give each rank its own cores, if there are enough")
      ->check(CLI::IsMember({"cores", "none"}));
  app.add_option("--join-timeout", options.join_timeout, "Seconds to wait for the other nodes")
      ->check(CLI::Range(0.1, kLongestTimeout));
  app.add_option("--stop-timeout", options.stop_timeout, "Seconds that ranks have to save after SIGTERM or Ctrl-C")
      ->check(CLI::Range(0.0, kLongestTimeout));
  app.add_option("--node-timeout", options.node_timeout, "Seconds of silence after which an elastic job drops a node")
      ->check(CLI::Range(1.0, kLongestTimeout));
  app.add_option("--last-call", options.last_call, "Seconds without a new node after which an elastic job starts")
      ->check(CLI::Range(0.0, kLongestTimeout));
  try {
    app.parse(argc, argv);
    read_variables(app, cluster, variables);
  } catch (const CLI::CallForHelp&) {
    std::cout << app.help();
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    fail(printable(error.what()), ". --help lists the flags");
  }
  options.bind = bind == "cores";
  options.command = checked_command(app.remaining());
  options.node_rank = node_rank;
  place_node(cluster, options);
  options.ranks = count_ranks(ranks);
  take_secret(options);
  return options;
}

}  // namespace

std::optional<Options> parse_options(int argc, const char* const* argv) {
  std::vector<std::string> variables;
  try {
    return parse_flags(argc, argv, variables);
  } catch (const Error& error) {
    if (variables.empty()) throw;
    fail(error.what(), ". These variables count as flags: ", detail::join(variables));
  }
}

}  // namespace lockstep::launch
