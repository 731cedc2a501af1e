#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include <lockstep/core/sample_random.h>

namespace lockstep {

struct DataLoaderOptions;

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

/// A request that knows of the global batch around it.
struct ShareRequest : BatchRequest {
  uint64_t batch_seed = 0;
  int64_t global_rows = 0;

  /// The index of the sample so many places before this share's first, going round the global batch. May be empty.
  std::function<int64_t(int64_t places)> before;
};

/// Which samples make up each global batch, as a pure function of the seed, the epoch and the position. Ranks split
/// each batch, so nothing is padded or repeated. Without weights or lengths, the order takes no memory however large
/// the dataset is.
struct Sampler {
  struct Tables;

  int64_t samples = 0;
  int64_t global_batch_size = 1;
  bool shuffle = false;
  bool drop_last = false;
  uint64_t seed = 0;

  /// For weights or lengths.
  std::shared_ptr<const Tables> tables;

  /// Throws if the options contradict each other or the dataset.
  static Sampler of(int64_t samples, const DataLoaderOptions& options, uint64_t usual_seed);

  /// One that gives every sample once, in order.
  [[nodiscard]] Sampler in_order() const;

  [[nodiscard]] int64_t batch_count() const;

  /// `rank`'s share of a batch. Epochs and batches count from 0, and the lower ranks get any odd samples.
  [[nodiscard]] ShareRequest request(int64_t epoch, int64_t batch, int rank, int world_size) const;

  /// The rows of a batch from `start` on, and at most so `many`.
  [[nodiscard]] ShareRequest request_rows(int64_t epoch, int64_t batch, int64_t start, int64_t many) const;

  [[nodiscard]] int64_t rows_of(int64_t epoch, int64_t batch) const { return span_in(epoch, batch).second; }

  /// Each number of rows that some batch has.
  [[nodiscard]] std::set<int64_t> batch_sizes() const;

  /// Such as "60000 samples in batches of 128, shuffled, seed 0".
  [[nodiscard]] std::string describe() const;

 private:
  [[nodiscard]] bool goes_by_length() const;
  [[nodiscard]] int64_t draws() const;

  /// The first position of a batch in the epoch's order, and how many it takes.
  [[nodiscard]] std::pair<int64_t, int64_t> span_of(int64_t batch) const;
  [[nodiscard]] std::pair<int64_t, int64_t> span_in(int64_t epoch, int64_t batch) const;
  [[nodiscard]] int64_t index_at(int64_t position, uint64_t key) const;
};

}  // namespace detail
}  // namespace lockstep
