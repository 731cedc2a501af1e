#include <lockstep/distributed/startup/meeting.h>

#include <sys/stat.h>
#include <unistd.h>

#include <random>

#include <nlohmann/json.hpp>

#include <lockstep/core/error.h>
#include <lockstep/core/json.h>
#include <lockstep/core/log.h>
#include <lockstep/core/version.h>
#include <lockstep/distributed/backends/link.h>
#include <lockstep/distributed/startup/cores.h>
#include <lockstep/distributed/startup/sockets.h>

namespace lockstep::detail {

using nlohmann::json;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Introduction, node, machine, cpus, version, attempt)

/// Where rank 0 listens. The token tells this job's ranks from whatever else connects to, or listens on, that port.
struct Meeting::Invitation {
  std::vector<std::string> addresses;
  int port = 0;
  std::string token;

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Invitation, addresses, port, token)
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

}  // namespace

Meeting::Meeting(LaunchInfo launch, Seconds timeout)
    : launch_(std::move(launch)), timeout_(timeout), rank_zero_address_(kLoopback), own_address_(kLoopback) {
  if (launch_.size > 1) open_rendezvous();
  const Introduction own{node_identity(), machine_identity(), cpus_by_core(), std::string(version()), launch_.attempt};
  const std::vector<std::string> texts = all_gather(json_text(own));
  const std::string first_version = json::parse(texts.front()).at("version");
  for (const std::string& text : texts) {
    const json introduction = json::parse(text);
    if (const std::string its_version = introduction.at("version"); its_version != first_version) {
      fail("rank ", introductions_.size(), " runs Lockstep ", its_version, ", but rank 0 runs ", first_version,
           ". Start the same build everywhere");
    }
    introductions_.push_back(introduction);
  }
  if (launch_.size > 1) connect_ranks();
}

Layout Meeting::layout() const {
  std::vector<std::string> nodes;
  nodes.reserve(introductions_.size());
  for (const Introduction& introduction : introductions_) nodes.push_back(introduction.node);
  return Layout(nodes);
}

std::vector<std::string> Meeting::all_gather(const std::string& message) {
  return rendezvous_ ? rendezvous_->all_gather(message, timeout_) : std::vector{message};
}

void Meeting::open_rendezvous() {
  if (launch_.launcher == Launcher::Mpirun && (mpi_version() || launch_.master_port == 0)) {
    rendezvous_ = make_mpi_rendezvous(launch_.rank, launch_.size);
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
      listener = listen_on(launch_.master_port, is_loopback(launch_.master_address), launch_.master_address);
    }
    const auto store = open_store(launch_.master_address, launch_.master_port, std::move(listener), timeout_);
    return launch_.launcher_serves_store ? with_fresh_prefix(*store, launch_.rank, launch_.size, timeout_) : store;
  }());
  static int jobs_started = 0;
  store_ = with_prefix(**process_store, concat("lockstep/", jobs_started++));
  rendezvous_ = make_store_rendezvous(store_, launch_.rank, launch_.size);
}

void Meeting::connect_ranks() {
  Descriptor listener;
  Invitation invitation;
  if (launch_.rank == 0) {
    listener = listen_on(0, on_one_node() || is_loopback(launch_.master_address));
    std::random_device random;
    invitation = {.port = local_port(listener), .token = concat(std::hex, random(), random())};
    for (const Interface& interface : network_interfaces()) invitation.addresses.push_back(interface.address);
  }
  json::parse(all_gather(json_text(invitation)).front()).get_to(invitation);

  if (launch_.rank == 0) {
    accept_ranks(listener, invitation);
  } else {
    call_rank_zero(invitation);
  }
  // Rank 0's node reached it over loopback. It has to offer the address at which the other nodes arrived.
  const std::string address_of_rank_zero = all_gather(own_address_).front();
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
  std::vector<std::string> candidates{kLoopback};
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
       ". Set MASTER_ADDR to an address of its node that this one can reach");
}

std::shared_ptr<Store> Meeting::store() {
  if (!store_) {
    Descriptor listener = launch_.rank == 0 ? listen_on(0, is_loopback(own_address_)) : Descriptor();
    const auto port = parse_integer(all_gather(listener ? concat(local_port(listener)) : "").front());
    store_ = open_store(rank_zero_address_, static_cast<int>(port.value_or(0)), std::move(listener), timeout_);
  }
  return store_;
}

}  // namespace lockstep::detail
