#pragma once

#include <deque>
#include <utility>

#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep::detail {

/// Keeps buckets' gradients alive until the collectives that read them have ended.
class GradientsInFlight {
 public:
  GradientsInFlight() = default;
  GradientsInFlight(const GradientsInFlight&) = delete;
  GradientsInFlight& operator=(const GradientsInFlight&) = delete;
  ~GradientsInFlight() { abandon(); }

  void add(at::Tensor gradients, Arrival added) { shipments_.emplace_back(std::move(gradients), std::move(added)); }

  /// Carries out a plan whose work returns a StreamEvent.
  void send(const World& world, const auto& plan, const at::Tensor& gradients, bool in_background) {
    in_background ? add(gradients, Dispatch::launch(world, plan).share())
                  : static_cast<void>(Dispatch::run(world, plan));
  }

  /// The host waits for CPU tensors, and the current stream on a GPU. Throws what a collective threw.
  void await_all_but(size_t latest) {
    while (shipments_.size() > latest) {
      const auto [gradients, added] = std::move(shipments_.front());
      shipments_.pop_front();
      added.get().hold_current_stream();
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
  std::deque<std::pair<at::Tensor, Arrival>> shipments_;
};

}  // namespace lockstep::detail
