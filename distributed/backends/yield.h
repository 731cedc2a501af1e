#pragma once

#include <chrono>

namespace lockstep::detail {

/// When a thread should not yield. The rests grow while another process keeps taking its core, so that one that only
/// passed by costs little.
class YieldRests {
 public:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] bool is_resting(Clock::time_point now) const { return now < resumes_; }

  /// Takes note of a yield, during which this process's own threads ran for `own_time`.
  void record(Clock::time_point start, Clock::time_point end, Clock::duration own_time);

 private:
  Clock::time_point resumes_;
  Clock::duration rest_{};
};

/// Offers the thread's core to others, unless another process has lately kept it after such an offer. A busy one keeps
/// it for a whole time slice, while this process's own threads soon give it back. Returns whether it made the offer.
/// Own threads that run on other cores meanwhile can hide that process, and the offers then go on.
bool yield_own_core();

}  // namespace lockstep::detail
