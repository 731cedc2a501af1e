#pragma once

#include <cstdint>
#include <map>
#include <string>

#include <lockstep/core/text.h>

namespace lockstep::monitor {

struct WaitTotals {
  int64_t count = 0;   ///< Waits that have ended.
  Seconds time{0};     ///< Their sum.
  int64_t active = 0;  ///< Waits that are under way.
};

/// The totals of all wait counters by name. They include those that LibTorch has made for itself since the first
/// WaitCounter, or the first call of this.
std::map<std::string, WaitTotals> wait_totals();

}  // namespace lockstep::monitor
