#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include <lockstep/distributed/collectives/layout.h>
#include <lockstep/distributed/startup/launch_info.h>
#include <lockstep/distributed/startup/rendezvous.h>
#include <lockstep/distributed/watchdog/channel.h>

namespace lockstep::detail {

using CpusByCore = std::map<int, std::vector<int>>;

/// The first contact between the ranks of a job: who is where, and how to reach rank 0. Making one is a collective.
class Meeting {
 public:
  Meeting(LaunchInfo launch, Seconds timeout);

  [[nodiscard]] const Layout& layout() const { return layout_; }

  /// By rank, for those that share this one's cores. Containers do, although they are separate nodes.
  [[nodiscard]] const std::map<int, CpusByCore>& cpus_on_machine() const { return cpus_on_machine_; }

  /// The most restarts that any rank knows of. torchrun counts only those that a node's own ranks caused.
  [[nodiscard]] int attempt() const { return attempt_; }

  /// The connections between rank 0 and each other rank, for the watchdog. Call it once.
  std::vector<Channel> take_channels() { return std::move(channels_); }

  /// The address at which the other ranks can reach this one.
  [[nodiscard]] const std::string& own_address() const { return own_address_; }

  /// Gives all ranks what `judge` makes of their messages on rank 0. If that throws, all do.
  std::string decide(const std::string& message,
                     const std::function<std::string(const std::vector<std::string>&)>& judge);

  /// The numbers of this node's ranks, in their order.
  std::vector<int> gather_in_node(int number);

  /// It may start MPI, and is then a collective.
  const std::shared_ptr<MpiRanks>& mpi_ranks();

  /// For the good end of the job.
  void close();

  /// A store for this job's Gloo and NCCL. Under `mpirun` there is none yet, so this is a collective.
  std::shared_ptr<Store> store();

 private:
  struct Invitation;

  void open_rendezvous();
  void introduce();
  std::string consult(const std::string& message, const Rendezvous::Judge& judge);
  std::string broadcast(const std::string& message);
  void connect_ranks();
  void accept_ranks(const Descriptor& listener, const Invitation& invitation);
  void call_rank_zero(const Invitation& invitation);
  [[nodiscard]] bool beside_rank_zero(int rank) const { return layout_.node_of_rank[rank] == 0; }

  LaunchInfo launch_;
  Seconds timeout_;
  std::shared_ptr<Store> store_;
  std::unique_ptr<Rendezvous> rendezvous_;
  std::shared_ptr<MpiRanks> mpi_ranks_;
  Layout layout_{std::vector{0}};
  std::map<int, CpusByCore> cpus_on_machine_;
  int attempt_ = 0;
  std::vector<Channel> channels_;
  std::string rank_zero_address_;
  std::string own_address_;
};

/// Gives a job under torchrun an id of its own, and counts all its starts. torchrun gives many jobs one id, and counts
/// no restart when a node joins. A collective.
void recall_torchrun_job(LaunchInfo& launch, Meeting& meeting);

}  // namespace lockstep::detail
