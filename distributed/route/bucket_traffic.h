#pragma once

#include <future>
#include <vector>

#include <lockstep/core/stream.h>
#include <lockstep/distributed/step/buckets.h>

namespace lockstep::detail {

/// The reductions of a step's gradient buckets that have left.
class BucketTraffic {
 public:
  /// `operation` is AllReduce or ReduceScatter. It follows what is now on the current stream.
  struct Shipment {
    const Bucket& bucket;
    const ShardOwners& owners;
    size_t index;
    Operation operation;
    Precision compression;
  };

  /// Sends the bucket on the communication thread.
  void send_in_background(const World& world, const Shipment& shipment);
  static void send_now(const World& world, const Shipment& shipment);

  /// See `Group::announce`.
  static void announce(const World& world, const Shipment& shipment);

  /// Makes what follows wait for all that was sent: the host for CPU tensors, and the current stream on a GPU.
  void join();

  /// The same, but without throwing what went wrong.
  void abandon() noexcept;

 private:
  std::vector<std::future<StreamEvent>> in_flight_;
};

}  // namespace lockstep::detail
