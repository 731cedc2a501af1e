#include <lockstep/data/tar_images.h>

#include <algorithm>
#include <array>

#include <lockstep/core/log.h>

namespace lockstep {

ImageSample TarImages::operator()(const TarSample& sample, SampleRandom& random) const try {
  constexpr std::array kKinds{"jpg", "jpeg", "png", "webp"};
  const auto* const found = std::ranges::find_if(kKinds, [&](const char* kind) { return sample.files.contains(kind); });
  const std::string kind = found == kKinds.end() ? kKinds.front() : *found;
  return {apply_transforms(transforms, Image::from_bytes(sample.at(kind), sample.key + '.' + kind, image), random),
          sample.integer("cls")};
} catch (const ImageError& error) {
  if (!skip_damaged) throw;
  log::warning("skipping a sample of ", quote(sample.shard.string()), ": ", error.what());
  throw SkipSample(error.what());
}

}  // namespace lockstep
