#pragma once

#include <string>
#include <string_view>

#include <c10/util/WaitCounter.h>

#include <lockstep/torch_internals/wait_totals.h>

namespace lockstep::monitor {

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

}  // namespace lockstep::monitor
