#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <lockstep/engine/data/sample_random.h>

namespace lockstep {

/// The samples that one rank is to load for one batch. There may be none.
struct BatchRequest {
  std::vector<int64_t> indices;
  uint64_t epoch_seed = 0;

  /// The stream of the sample with this index in the dataset.
  [[nodiscard]] SampleRandom random(int64_t index) const {
    return SampleRandom(detail::derive_seed(epoch_seed, index));
  }
};

namespace detail {

/// Which samples make up each global batch, as a pure function of the seed, the epoch and the position. Ranks split
/// each batch, so nothing is padded or repeated, and the order takes no memory however large the dataset is.
struct Sampler {
  int64_t samples = 0;
  int64_t global_batch_size = 1;
  bool shuffle = false;
  bool drop_last = false;
  uint64_t seed = 0;

  [[nodiscard]] int64_t batch_count() const;

  /// `rank`'s share of a batch. Epochs and batches count from 0, and the lower ranks get any odd samples.
  [[nodiscard]] BatchRequest request(int64_t epoch, int64_t batch, int rank, int world_size) const;

  /// Each number of rows that some share has.
  [[nodiscard]] std::vector<int64_t> share_sizes(int world_size) const;

  /// Such as "60000 samples in batches of 128, shuffled, seed 0".
  [[nodiscard]] std::string describe() const;
};

}  // namespace detail
}  // namespace lockstep
