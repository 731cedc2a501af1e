#pragma once

#include <bit>
#include <cstdint>

namespace lockstep::detail {

/// For a check that costs too much to make at each `occasion`, counted from 1: it is due at the powers of two, and at
/// every hundredth.
constexpr bool is_spot_check_due(uint64_t occasion) {
  constexpr uint64_t kMostOccasionsBetweenChecks = 100;
  return std::has_single_bit(occasion) || occasion % kMostOccasionsBetweenChecks == 0;
}

}  // namespace lockstep::detail
