#include <lockstep/core/random.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace lockstep::detail {

/// A Feistel network permutes the enclosing power of four, and is applied again while the result is out of range.
uint64_t permute(uint64_t position, uint64_t count, uint64_t key) {
  constexpr unsigned kLeastHalfBits = 4;  // Narrower halves would favour some orders of a tiny dataset.
  constexpr uint64_t kRounds = 8;
  const unsigned half_bits = std::max(kLeastHalfBits, (static_cast<unsigned>(std::bit_width(count - 1)) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  do {
    uint64_t left = position >> half_bits;
    uint64_t right = position & mask;
    for (uint64_t round = 0; round < kRounds; ++round)
      left = std::exchange(right, left ^ (scramble(key + (right * kRounds + round) * kGoldenGamma) & mask));
    position = left << half_bits | right;
  } while (position >= count);
  return position;
}

}  // namespace lockstep::detail
