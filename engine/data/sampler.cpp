#include <lockstep/engine/data/sampler.h>

#include <algorithm>
#include <bit>
#include <set>

#include <lockstep/core/text.h>
#include <lockstep/distributed/backends/buffer.h>

namespace lockstep {
namespace {

/// Where a keyed permutation of 0 to `count` - 1 sends `position`. A Feistel network permutes the enclosing power of
/// four, and is applied again while the result is out of range. Checkpoints rely on this order never changing.
uint64_t permute(uint64_t position, uint64_t count, uint64_t key) {
  constexpr unsigned kLeastHalfBits = 4;  // Narrower halves would favour some orders of a tiny dataset.
  constexpr uint64_t kRounds = 8;
  const unsigned half_bits = std::max(kLeastHalfBits, (static_cast<unsigned>(std::bit_width(count - 1)) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  do {
    uint64_t left = position >> half_bits;
    uint64_t right = position & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      left = std::exchange(right,
                           left ^ (detail::scramble(key + (right * kRounds + round) * detail::kGoldenGamma) & mask));
    }
    position = left << half_bits | right;
  } while (position >= count);
  return position;
}

}  // namespace

int64_t detail::Sampler::batch_count() const {
  return samples / global_batch_size + (!drop_last && samples % global_batch_size > 0 ? 1 : 0);
}

BatchRequest detail::Sampler::request(int64_t epoch, int64_t batch, int rank, int world_size) const {
  const int64_t first = batch * global_batch_size;
  const auto shares = detail::Partition::even(std::clamp<int64_t>(samples - first, 0, global_batch_size), world_size);
  const uint64_t key = detail::derive_seed(seed, epoch);

  BatchRequest request{.indices = std::vector<int64_t>(shares.length(rank)), .epoch_seed = detail::derive_seed(key, 0)};
  int64_t position = first + shares.start(rank);
  for (int64_t& index : request.indices) {
    index = shuffle ? static_cast<int64_t>(permute(position, samples, key)) : position;
    ++position;
  }
  return request;
}

std::vector<int64_t> detail::Sampler::share_sizes(int world_size) const {
  std::set<int64_t> sizes;
  for (const int64_t batch : {int64_t{0}, batch_count() - 1}) {
    const int64_t rows = std::min(global_batch_size, samples - batch * global_batch_size);
    sizes.insert({rows / world_size, (rows + world_size - 1) / world_size});
  }
  return {sizes.begin(), sizes.end()};
}

std::string detail::Sampler::describe() const {
  return detail::concat(samples, " samples in batches of ", global_batch_size, shuffle ? ", shuffled" : "",
                        drop_last ? ", dropping the last" : "", ", seed ", seed);
}

}  // namespace lockstep
