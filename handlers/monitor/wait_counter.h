#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include <c10/util/WaitCounter.h>

#include <lockstep/core/text.h>

namespace lockstep::monitor {

struct WaitTotals {
  int64_t count = 0;   ///< Waits that have ended.
  Seconds time{0};     ///< Their sum.
  int64_t active = 0;  ///< Waits that are under way.
};

/// Counts and times the waits of one name, on any threads. Counters of the same name share their totals.
class WaitCounter {
 public:
  explicit WaitCounter(std::string_view name);

  /// The wait lasts until the guard is destroyed or told to `stop()`. The counter must outlive it.
  [[nodiscard]] c10::monitor::WaitCounterHandle::WaitGuard start() { return handle_.start(); }

  [[nodiscard]] WaitTotals totals() const;

 private:
  std::string name_;
  c10::monitor::WaitCounterHandle handle_;
};

/// The totals of all wait counters by name. They include those that LibTorch has made for itself since the first
/// WaitCounter, or the first call of this.
std::map<std::string, WaitTotals> wait_totals();

}  // namespace lockstep::monitor
