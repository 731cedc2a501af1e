#include <lockstep/distributed/startup/meeting.h>

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include <nlohmann/json.hpp>

#include <lockstep/core/error.h>
#include <lockstep/core/log.h>
#include <lockstep/core/version.h>
#include <lockstep/distributed/backends/link.h>
#include <lockstep/distributed/startup/cores.h>
#include <lockstep/distributed/startup/sealed_store.h>
#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/formats/json.h>

namespace lockstep::detail {

using nlohmann::json;

/// Where rank 0 listens. The token tells this job's ranks from whatever else connects to, or listens on, that port.
struct Meeting::Invitation {
  std::vector<std::string> addresses;
  int port = 0;
  std::string token;
  std::string nearby_address;  ///< For the ranks of its own node.

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Invitation, addresses, port, token, nearby_address)
};

namespace {

using Clock = std::chrono::steady_clock;

std::string machine_identity() {
  const std::string boot = first_line_of("/proc/sys/kernel/random/boot_id");
  return boot.empty() ? first_line_of("/proc/sys/kernel/hostname") : boot;
}

/// Containers on one machine can share a host name, and test hosts share /dev/shm too, so neither identifies a node.
std::string node_identity() {
  struct stat network{};
  stat("/proc/self/ns/net", &network);
  return concat(machine_identity(), ' ', network.st_ino, ' ', process_variable("LOCKSTEP_NODE").value_or(""));
}

/// What each rank says of itself when the job starts.
struct Introduction {
  std::string node;     ///< Equal exactly for ranks that can share memory and loopback.
  std::string machine;  ///< Equal for nodes that share cores too.
  CpusByCore cpus;
  std::string version;
  int attempt = 0;

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Introduction, node, machine, cpus, version, attempt)
};

/// Each rank learns the details only of those on its own machine.
std::vector<std::string> answer_introductions(const std::vector<std::string>& texts) {
  std::vector<std::string> nodes;
  std::vector<std::string> machines;
  std::map<std::string, std::map<int, CpusByCore>> cpus;
  int attempt = 0;
  for (const std::string& text : texts) {
    const json said = json::parse(text);
    const auto rank = static_cast<int>(nodes.size());
    if (const std::string its_version = said.at("version"); its_version != version())
      fail("rank ", rank, " runs Lockstep ", its_version, ", but rank 0 runs ", version(),
           ". Start the same build everywhere");
    const auto introduction = said.get<Introduction>();
    nodes.push_back(introduction.node);
    machines.push_back(introduction.machine);
    cpus[introduction.machine][rank] = introduction.cpus;
    attempt = std::max(attempt, introduction.attempt);
  }
  const json node_of_rank = Layout(nodes).node_of_rank;
  std::map<std::string, std::string> answers;
  for (const auto& [machine, its_cpus] : cpus)
    answers[machine] = json_text({{"nodes", node_of_rank}, {"cpus", its_cpus}, {"attempt", attempt}});
  for (std::string& machine : machines) machine = answers.at(machine);
  return machines;
}

/// Where rank 0 listens for the ranks of several nodes.
std::string address_for_nodes(const LaunchInfo& launch) {
  if (launch.master_address.empty()) return kEveryInterface;
  return is_loopback(launch.master_address) ? kLoopback : listening_address(launch.master_address);
}

}  // namespace

Meeting::Meeting(LaunchInfo launch, Seconds timeout)
    : launch_(std::move(launch)),
      timeout_(timeout),
      mpi_ranks_(launch_.hosted_ranks),
      rank_zero_address_(kLoopback),
      own_address_(kLoopback) {
  if (launch_.size > 1) open_rendezvous();
  introduce();
  if (launch_.size > 1) connect_ranks();
}

void Meeting::introduce() {
  const Introduction own{node_identity(), machine_identity(), cpus_by_core(), std::string(version()), launch_.attempt};
  const json answer = json::parse(consult(json_text(own), answer_introductions));
  layout_ = Layout(answer.at("nodes").get<std::vector<int>>());
  answer.at("cpus").get_to(cpus_on_machine_);
  attempt_ = answer.at("attempt");
}

/// A reply's first letter says whether it is the judge's error.
std::string Meeting::consult(const std::string& message, const Rendezvous::Judge& judge) {
  if (!rendezvous_) return judge({message}).front();
  const auto marking = [&](const std::vector<std::string>& messages) {
    try {
      std::vector<std::string> replies = judge(messages);
      for (std::string& reply : replies) reply.insert(0, "+");
      return replies;
    } catch (const Error& error) {
      return std::vector(messages.size(), concat('-', error.what()));
    }
  };
  const std::string reply = rendezvous_->consult(message, marking, timeout_);
  if (reply.starts_with('+')) return reply.substr(1);
  if (launch_.rank == 0) std::this_thread::sleep_for(Seconds(0.3));  // The others have yet to read it from our store.
  fail(reply.substr(1));
}

std::string Meeting::decide(const std::string& message,
                            const std::function<std::string(const std::vector<std::string>&)>& judge) {
  return consult(message, [&](const std::vector<std::string>& all) { return std::vector(all.size(), judge(all)); });
}

std::string Meeting::broadcast(const std::string& message) {
  return decide(launch_.rank == 0 ? message : "", [](const std::vector<std::string>& all) { return all.front(); });
}

std::vector<int> Meeting::gather_in_node(int number) {
  return json::parse(consult(concat(number), [&](const std::vector<std::string>& numbers) {
    std::vector<std::string> replies(numbers.size());
    for (const std::vector<int>& ranks : layout_.ranks_of_node) {
      json of_node = json::array();
      for (const int rank : ranks) of_node.push_back(json::parse(numbers[rank]));
      for (const int rank : ranks) replies[rank] = json_text(of_node);
    }
    return replies;
  }));
}

const std::shared_ptr<MpiRanks>& Meeting::mpi_ranks() {
  if (!mpi_ranks_) mpi_ranks_ = launched_mpi_ranks(launch_.rank, launch_.size, timeout_);
  return mpi_ranks_;
}

void Meeting::close() {
  if (mpi_ranks_) release_mpi_ranks(*mpi_ranks_);
}

void Meeting::open_rendezvous() {
  if (mpi_ranks_ || (launch_.launcher == Launcher::Mpirun && (mpi_version() || launch_.master_port == 0))) {
    rendezvous_ = make_mpi_rendezvous(mpi_ranks());
    return;
  }
  if (launch_.launcher == Launcher::Srun && launch_.rank == 0 && process_variable("SLURM_PTY_PORT") &&
      isatty(STDIN_FILENO) != 0) {
    log::warning("waiting for the ", launch_.size,
                 " tasks of an 'srun --pty' step. If you typed this program into its shell, the others will never "
                 "come: start it there with 'lockstep launch -n N'");
  }
  // The port can be bound only once, so the store lasts as long as the process, and its jobs use different keys.
  static const auto* const process_store = new auto([&] {
    Descriptor listener;
    if (launch_.rank == 0 && !launch_.launcher_serves_store) {
      listener = listen_on(launch_.master_port, listening_address(launch_.master_address));
    }
    auto store = open_store(launch_.master_address, launch_.master_port, std::move(listener), timeout_);
    const std::optional<Secret> secret = Secret::given();
    compare_secrets(*store, secret, launch_.rank);
    if (secret) store = sealed(*store, *secret);
    // What an earlier attempt has sealed must not pass for this one's either.
    if (secret || launch_.launcher_serves_store)
      store = with_fresh_prefix(*store, launch_.rank, launch_.size, timeout_);
    return store;
  }());
  static int jobs_started = 0;
  store_ = with_prefix(**process_store, concat("lockstep/", jobs_started++));
  rendezvous_ = make_store_rendezvous(store_, launch_.rank, launch_.size);
}

void Meeting::connect_ranks() {
  Descriptor listener;
  Invitation invitation;
  if (launch_.rank == 0) {
    const std::string address = layout_.node_count() == 1 ? kLoopback : address_for_nodes(launch_);
    listener = listen_on(0, address);
    rank_zero_address_ = address == kEveryInterface ? kLoopback : address;
    invitation = {.port = local_port(listener), .token = random_token(), .nearby_address = rank_zero_address_};
    for (const Interface& interface : network_interfaces()) invitation.addresses.push_back(interface.address);
  }
  json::parse(broadcast(json_text(invitation))).get_to(invitation);

  if (launch_.rank == 0) {
    accept_ranks(listener, invitation);
  } else {
    call_rank_zero(invitation);
  }
  // Rank 0's node may have reached it over loopback. It has to offer the address at which the other nodes arrived.
  const std::string address_of_rank_zero = broadcast(own_address_);
  if (beside_rank_zero(launch_.rank)) own_address_ = address_of_rank_zero;
}

void Meeting::accept_ranks(const Descriptor& listener, const Invitation& invitation) {
  channels_.resize(launch_.size);
  std::vector<int> missing;
  for (int rank = 1; rank < launch_.size; ++rank) missing.push_back(rank);
  for (const auto start = Clock::now(); !missing.empty();) {
    if (Clock::now() - start > timeout_) {
      fail(name_ranks(missing), " could not connect to port ", invitation.port, " of rank 0 within ", timeout_.count(),
           " s. Ranks need to reach each other on all ports, so check for a firewall");
    }
    Channel channel(accept_from(listener, Seconds(0.5)));
    const std::vector<std::string> greeting = split(channel.receive(Seconds(5)).value_or(""), ' ');
    const auto rank = static_cast<int>(parse_integer(greeting.back()).value_or(0));
    if (greeting.front() != invitation.token || std::erase(missing, rank) == 0) continue;
    channel.send(invitation.token);
    if (!beside_rank_zero(rank)) own_address_ = local_address(channel.socket());
    channels_[rank] = std::move(channel);
  }
}

void Meeting::call_rank_zero(const Invitation& invitation) {
  std::vector<std::string> candidates{invitation.nearby_address};
  if (!beside_rank_zero(launch_.rank) && !is_loopback(launch_.master_address)) {
    candidates = launch_.master_address.empty() ? rank_addresses(invitation.addresses, network_interfaces())
                                                : std::vector{launch_.master_address};
    // Ranks that LOCKSTEP_NODE sets apart on one machine have all of rank 0's addresses themselves.
    if (candidates.empty()) candidates = {kLoopback};
  }
  std::string reason;
  for (const std::string& address : candidates) {
    reason = "it did not answer";
    Channel channel(try_connect(address, invitation.port, std::min(timeout_, Seconds(10)), reason));
    channel.send(concat(invitation.token, ' ', launch_.rank));
    if (channel.receive(timeout_) != invitation.token) continue;
    rank_zero_address_ = address;
    own_address_ = local_address(channel.socket());
    channels_.push_back(std::move(channel));
    return;
  }
  fail("cannot reach rank 0 at ", join(candidates, " or "), ", port ", invitation.port, ": ", reason,
       launch_.hosted_ranks ? ". Ranks need to reach each other over TCP, so check for a firewall"
                            : ". Set MASTER_ADDR to an address of its node that this one can reach");
}

std::shared_ptr<Store> Meeting::store() {
  if (!store_) {
    Descriptor listener;
    if (launch_.rank == 0) listener = listen_on(0, is_loopback(own_address_) ? kLoopback : address_for_nodes(launch_));
    const auto port = parse_integer(broadcast(listener ? concat(local_port(listener)) : ""));
    store_ = open_store(rank_zero_address_, static_cast<int>(port.value_or(0)), std::move(listener), timeout_);
    // MPI has admitted the ranks, and may not have passed the variable on to all of them.
    const std::string key = broadcast(launch_.rank == 0 && Secret::given() ? random_token() : "");
    if (!key.empty()) store_ = sealed(*store_, Secret(key));
  }
  return store_;
}

}  // namespace lockstep::detail
