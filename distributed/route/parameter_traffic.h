#pragma once

#include <vector>

#include <lockstep/distributed/step/buckets.h>
#include <lockstep/torch_internals/arrivals.h>

namespace lockstep::detail {

/// The all-gathers of updated parameters that go on after the optimizer's step has returned.
class ParameterTraffic {
 public:
  explicit ParameterTraffic(const Buckets& memory) : memory_(memory) {}
  ParameterTraffic(const ParameterTraffic&) = delete;
  ParameterTraffic& operator=(const ParameterTraffic&) = delete;
  ~ParameterTraffic();

  /// The call that it makes for a bucket.
  [[nodiscard]] static Call call_for(size_t bucket);

  /// Sends the `buckets`, in that order, on the communication thread. Nothing may be travelling.
  void send(const World& world, const std::vector<size_t>& buckets);

  /// Makes what follows wait for all that was sent.
  void join();

 private:
  void forget();

  const Buckets& memory_;
  Arrival all_sent_;
  std::vector<c10::Storage> expected_;
};

}  // namespace lockstep::detail
