#pragma once

#include <chrono>
#include <thread>

#include <lockstep/distributed/backends/yield.h>

namespace lockstep::detail {

/// How one wait passes its time before it sleeps. Ranks in step arrive within a fraction of a millisecond, and waking
/// a sleeper costs about a tenth of that, so a rank with a core of its own stays awake for so long.
class Backoff {
 public:
  /// Set on the communication thread, whose core belongs to the computation.
  static inline thread_local bool in_background = false;

  explicit Backoff(bool has_own_core) : has_own_core_(has_own_core), patient_(has_own_core && !in_background) {}

  /// Passes a moment. Returns false, at once, when it is time to sleep instead.
  bool spin() {
    if (++rounds_ <= kBusyRounds && patient_) {
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
      return true;
    }
    if (waited() > (patient_ ? kPatientWait : kBriefWait)) return false;
    if (has_own_core_) return yield_own_core() || (patient_ && waited() < kWaitOnCrowdedCore);
    std::this_thread::yield();
    return true;
  }

  /// The time since the busy rounds ended.
  std::chrono::steady_clock::duration waited() {
    const auto now = std::chrono::steady_clock::now();
    if (start_ == decltype(start_)()) start_ = now;
    return now - start_;
  }

 private:
  static constexpr int64_t kBusyRounds = 200;
  static constexpr std::chrono::microseconds kPatientWait{2000};
  static constexpr std::chrono::microseconds kWaitOnCrowdedCore{400};
  static constexpr std::chrono::microseconds kBriefWait{50};

  bool has_own_core_;
  bool patient_;
  int64_t rounds_ = 0;
  std::chrono::steady_clock::time_point start_;
};

}  // namespace lockstep::detail
