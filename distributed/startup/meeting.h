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

/// What each rank says of itself when the job starts.
struct Introduction {
  std::string node;                      ///< Equal exactly for ranks that can share memory and loopback.
  std::string machine;                   ///< Equal for nodes that share cores too, as containers do.
  std::map<int, std::vector<int>> cpus;  ///< By core.
  std::string version;
  int attempt = 0;
};

/// The first contact between the ranks of a job: who is where, and how to reach rank 0. Making one is a collective.
class Meeting {
 public:
  Meeting(LaunchInfo launch, Seconds timeout);

  [[nodiscard]] const std::vector<Introduction>& introductions() const { return introductions_; }
  [[nodiscard]] Layout layout() const;

  /// The connections between rank 0 and each other rank, for the watchdog. Call it once.
  std::vector<Channel> take_channels() { return std::move(channels_); }

  /// The address at which the other ranks can reach this one.
  [[nodiscard]] const std::string& own_address() const { return own_address_; }

  std::vector<std::string> all_gather(const std::string& message);

  /// A store for this job's Gloo and NCCL. Under `mpirun` there is none yet, so this is a collective.
  std::shared_ptr<Store> store();

 private:
  struct Invitation;

  void open_rendezvous();
  void connect_ranks();
  void accept_ranks(const Descriptor& listener, const Invitation& invitation);
  void call_rank_zero(const Invitation& invitation);
  [[nodiscard]] bool on_one_node() const { return layout().node_count() == 1; }
  [[nodiscard]] bool beside_rank_zero(int rank) const { return introductions_[rank].node == introductions_[0].node; }

  LaunchInfo launch_;
  Seconds timeout_;
  std::shared_ptr<Store> store_;
  std::unique_ptr<Rendezvous> rendezvous_;
  std::vector<Introduction> introductions_;
  std::vector<Channel> channels_;
  std::string rank_zero_address_;
  std::string own_address_;
};

}  // namespace lockstep::detail
