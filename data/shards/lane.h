#pragma once

// A pass over shards is divided into lanes. A lane is a fixed sequence of samples, whose position takes a few numbers,
// so any reader can take it over or share it.

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <lockstep/data/shards/tar_reader.h>

namespace lockstep::detail {

struct Lane {
  struct OpenShard {
    int64_t place;  ///< In the pass's order of shards.
    TarPosition position;
  };

  /// The shards that have yet to be opened are at the places from `first` to before `end`, `step` apart.
  int64_t first = 0;
  int64_t step = 1;
  int64_t end = 0;

  /// Samples are read in blocks. This is how the shards stood when the present one began.
  std::vector<OpenShard> open;
  int64_t block = 0;

  /// The next sample to give, counted from that block's start, and the distance to the one after.
  int64_t next = 0;
  int64_t stride = 1;
};

/// The lanes of one of `readers`, for a whole pass over so many shards.
std::vector<Lane> first_lanes(int64_t shards, int64_t reader, int64_t readers);

/// One reader's part of `lanes`. Each gets equally many whole ones, and the rest are shared sample by sample.
std::vector<Lane> deal_lanes(const std::vector<Lane>& lanes, int64_t reader, int64_t readers);

std::vector<int64_t> encode_lanes(const std::vector<Lane>& lanes);
std::vector<Lane> decode_lanes(std::span<const int64_t> numbers);

/// Reads lanes, one after another.
class LaneReader {
 public:
  struct Drawn {
    TarSample sample;

    /// For its random stream. It depends on the pass, the shard and the sample's place there.
    uint64_t seed;
  };

  LaneReader(std::shared_ptr<const TarShards> shards, std::vector<Lane> lanes, uint64_t pass_seed, bool shuffles);

  [[nodiscard]] std::optional<Drawn> next();

  /// What is left to give.
  [[nodiscard]] const std::vector<Lane>& lanes() const { return lanes_; }

 private:
  struct Shard {
    int64_t place;
    std::unique_ptr<TarReader> reader;
  };

  [[nodiscard]] int64_t index_at(int64_t place) const;
  void open(const Lane::OpenShard& shard);
  void read_block();

  std::shared_ptr<const TarShards> shards_;
  std::vector<Lane> lanes_;
  uint64_t seed_;
  bool shuffles_;

  // Of the first lane, once its present block has been read.
  std::optional<std::vector<Drawn>> block_;
  std::vector<Shard> open_;
  int64_t next_place_ = 0;
};

}  // namespace lockstep::detail
