#pragma once

#include <memory>
#include <thread>
#include <vector>

#include <lockstep/distributed/watchdog/channel.h>
#include <lockstep/distributed/watchdog/health.h>

namespace lockstep::detail {

/// A thread on each rank that notices failures and agrees on their cause, over connections of its own to rank 0.
///
/// Rank 0 and the others exchange heartbeats. A closed connection, a long silence, an overdue collective or
/// `Health::raise` is an alarm. Rank 0 then asks every rank what it is doing, and sends all of them one verdict. If
/// rank 0 itself is lost, the others each conclude that. Time during which this process was suspended does not count.
class Watchdog {
 public:
  struct Setup {
    int rank;
    std::vector<int> node_of_rank;
    Seconds timeout;
    /// Indexed by rank. Rank 0 has one to every other rank, and the others have only the first.
    std::vector<Channel> channels;
  };

  Watchdog(std::shared_ptr<Health> health, Setup setup);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  /// Without `finish`, the other ranks take this one for dead.
  ~Watchdog();

  /// Returns when every rank has called it, so that connections may close, or when the job has failed.
  void finish();

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
  std::thread thread_;
};

}  // namespace lockstep::detail
