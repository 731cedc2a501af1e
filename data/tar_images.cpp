#include <lockstep/data/tar_images.h>

#include <lockstep/core/log.h>
#include <lockstep/data/file_names.h>

namespace lockstep {

std::string extension_of_picture(const TarSample& sample) {
  for (const char* usual : {"jpg", "jpeg", "jpe", "jfif", "png", "webp"}) {
    if (sample.files.contains(usual)) return usual;
  }
  for (const auto& [extension, bytes] : sample.files) {
    if (detail::is_picture_extension(extension)) return extension;
  }
  return "jpg";
}

ImageSample TarImages::operator()(const TarSample& sample, SampleRandom& random) const try {
  const std::string kind = extension_of_picture(sample);
  return {apply_transforms(transforms, Image::from_bytes(sample.at(kind), sample.key + '.' + kind, image), random),
          sample.integer("cls")};
} catch (const ImageError& error) {
  if (!skip_damaged) throw;
  log::warning("skipping a sample of ", quote(sample.shard.string()), ": ", error.what());
  throw SkipSample(error.what());
}

}  // namespace lockstep
