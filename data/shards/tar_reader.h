#pragma once

#include <memory>
#include <optional>

#include <lockstep/data/tar_shards.h>

namespace lockstep::detail {

/// Where a sample begins in its shard.
struct TarPosition {
  int64_t sample = 0;

  /// In the tar, once it is unpacked.
  int64_t byte = 0;
};

/// One shard's samples, in order. Errors name the shard.
class TarReader {
 public:
  virtual ~TarReader() = default;
  [[nodiscard]] virtual std::optional<TarSample> next() = 0;

  /// That of the sample which `next` would give.
  [[nodiscard]] virtual TarPosition position() const = 0;
};

/// It seeks to `start` in a plain tar, and unpacks a compressed one up to there.
std::unique_ptr<TarReader> open_tar(const std::filesystem::path& path, TarPosition start, int64_t max_sample_bytes);

}  // namespace lockstep::detail
