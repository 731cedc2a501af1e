#pragma once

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

}  // namespace lockstep
