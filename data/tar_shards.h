#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace lockstep {

/// Neighbouring files of a tar whose paths agree up to the first dot of their names, as in WebDataset.
struct TarSample {
  std::filesystem::path shard;

  /// That common part.
  std::string key;

  /// Each file's bytes, by the rest of its name in lower case, such as "jpg" or "seg.png".
  std::map<std::string, std::string> files;

  /// Throws, with what there is, if there is no such file.
  [[nodiscard]] const std::string& at(const std::string& extension) const;

  /// The whole number that such a file holds as text, as "cls" does.
  [[nodiscard]] int64_t integer(const std::string& extension) const;
};

/// Tar files, plain or compressed with gzip, zstd, xz or bzip2, for a ShardLoader. Hidden files and folders such as
/// `__meta__` are passed over. A link, a scattered sample or damage is an error once the reading reaches it.
struct TarShards {
  std::vector<std::filesystem::path> files;

  /// A shuffle mixes blocks of so many samples, which each rank holds in memory. They come in turn from so many shards.
  int64_t shuffle_block = 1000;
  int64_t open_shards = 4;

  /// A larger sample is refused unread.
  int64_t max_sample_bytes = int64_t{1} << 30U;
};

/// The files that a pattern such as "train-{000000..000127}.tar" stands for.
std::vector<std::filesystem::path> expand_shards(const std::string& pattern);

}  // namespace lockstep
