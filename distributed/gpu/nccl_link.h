#pragma once

#include <future>
#include <memory>
#include <thread>
#include <vector>

#include <lockstep/distributed/gpu/platform.h>
#include <lockstep/distributed/watchdog/health.h>

namespace lockstep::detail {

class TensorCollectives;

/// A process's NCCL communicators, and a thread that watches their work.
///
/// The host leaves a collective as soon as it is queued, so the watchdog cannot time it. This thread fails the job when
/// one reports an error or outlasts the timeout. Once the job has failed, for any reason, it aborts the communicators,
/// which frees the threads that wait for the GPU.
class NcclLink {
 public:
  struct Setup {
    std::shared_ptr<const GpuPlatform> platform;
    std::shared_ptr<Store> store;  ///< Null for a job of one rank.
    c10::Device device;
    int rank;
    Seconds timeout;
  };

  NcclLink(std::shared_ptr<Health> health, Setup setup);
  NcclLink(const NcclLink&) = delete;
  NcclLink& operator=(const NcclLink&) = delete;
  ~NcclLink();

  /// The collectives among those ranks of the job. Call it within a checked call: the first use connects them. Groups
  /// of the same members share a communicator, which lasts as long as the job.
  TensorCollectives& among(const std::vector<int>& members);

  /// Waits for all that is queued. Throws if the job fails.
  void drain() const;

  /// The good end, once every rank has drained. All ranks call it together.
  void shut_down();

  /// Stops watching, and aborts what was not shut down. If that hangs, the thread is left behind after a few seconds.
  void close();

 private:
  class Watch;

  std::shared_ptr<Watch> watch_;
  std::future<void> ended_;
  std::thread thread_;
};

}  // namespace lockstep::detail
