#pragma once

#include <cstddef>
#include <deque>
#include <utility>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// Keeps buckets' gradients alive until the collectives that read them have ended. `Future` yields a StreamEvent.
template <typename Future>
class GradientsInFlight {
 public:
  void add(at::Tensor gradients, Future added) { shipments_.push_back({std::move(gradients), std::move(added)}); }

  /// Throws what a collective threw.
  void await_all_but(size_t latest) {
    while (shipments_.size() > latest) {
      Shipment oldest = std::move(shipments_.front());
      shipments_.pop_front();
      oldest.added.get().hold_current_stream();
    }
  }

  /// Waits for all, also past one that has failed.
  void abandon() noexcept {
    while (!shipments_.empty()) {
      try {
        await_all_but(0);
      } catch (...) {  // NOLINT(bugprone-empty-catch): it has failed the job, so the next collective throws it too
      }
    }
  }

 private:
  struct Shipment {
    at::Tensor gradients;
    Future added;
  };

  std::deque<Shipment> shipments_;
};

}  // namespace lockstep::detail
