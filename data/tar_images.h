#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include <lockstep/data/sample.h>
#include <lockstep/data/tar_shards.h>
#include <lockstep/data/transforms.h>

namespace lockstep {

/// For a ShardLoader: decodes a sample's picture, such as its "jpg" or "png", and takes its "cls" as the label.
struct TarImages {
  std::vector<Transform> transforms;
  ImageOptions image;

  /// Leaves out a picture that cannot be read, with a warning, where it would be an error.
  bool skip_damaged = false;

  ImageSample operator()(const TarSample& sample, SampleRandom& random) const;
};

/// That of the file which TarImages decodes, or "jpg" if the sample has no picture.
std::string extension_of_picture(const TarSample& sample);

/// The byte of a shard at which each of a sample's files begins. It lacks those that lie there compressed.
using TarOffsets = std::map<std::string, int64_t>;

/// Visits a shard's samples in order, as an index for random access needs. Errors name the shard, also those of
/// `visit`.
void scan_shard(const std::filesystem::path& shard,
                const std::function<void(const TarSample& sample, const TarOffsets& offsets)>& visit);

}  // namespace lockstep
