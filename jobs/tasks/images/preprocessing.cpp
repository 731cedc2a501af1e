#include <lockstep/jobs/tasks/images/preprocessing.h>

#include <algorithm>
#include <cmath>

namespace lockstep::jobs {
namespace {

Interpolation interpolation_of(const Preprocessing& steps) {
  if (steps.interpolation == "nearest") return Interpolation::Nearest;
  return steps.interpolation == "bicubic" ? Interpolation::Bicubic : Interpolation::Bilinear;
}

Transform resizing_of(const Preprocessing& steps) {
  const auto [height, width] = steps.resize;
  const Interpolation interpolation = interpolation_of(steps);
  if (!steps.keeps_proportions) return ResizeTo{{height, width}, interpolation};
  if (height == width) return Resize{height, interpolation};
  // For an input that is not square, timm rounds to the nearest.
  return [=](Image& image, SampleRandom& /*random*/) {
    const auto rows = static_cast<double>(image.height());
    const auto columns = static_cast<double>(image.width());
    const double factor = std::min(rows / static_cast<double>(height), columns / static_cast<double>(width));
    image.resize(std::llrint(rows / factor), std::llrint(columns / factor), interpolation);
  };
}

std::vector<Transform> centre_view_of(const Preprocessing& steps) {
  const ImageSize size(steps.size[0], steps.size[1]);
  const auto crop_rounding_down = [size](Image& image, SampleRandom& /*random*/) {
    image.crop({(image.height() - size.height) / 2, (image.width() - size.width) / 2, size.height, size.width});
  };
  return {resizing_of(steps), steps.crop_rounds_down ? Transform(crop_rounding_down) : CenterCrop{size}};
}

/// As in timm. But if the validation squashes pictures, the crop's proportions are drawn around the picture's own.
Transform random_view_of(const Preprocessing& steps, double least_area) {
  return [=](Image& image, SampleRandom& random) {
    const ImageSize size(steps.size[0], steps.size[1]);
    const ImageSize shape = steps.keeps_proportions ? size : ImageSize(image.height(), image.width());
    const double ratio = static_cast<double>(shape.width) / static_cast<double>(shape.height);
    RandomResizedCrop{size, {least_area, 1}, {ratio * 3 / 4, ratio * 4 / 3}, interpolation_of(steps)}(image, random);
  };
}

std::vector<Transform> ending_in_channel_order(std::vector<Transform> transforms, const Preprocessing& steps) {
  if (steps.reverses_channels)
    transforms.emplace_back([](Image& image, SampleRandom& /*random*/) { image = Image(image.pixels().flip(0)); });
  return transforms;
}

}  // namespace

std::vector<Transform> validation_transforms(const Preprocessing& preprocessing) {
  return ending_in_channel_order(centre_view_of(preprocessing), preprocessing);
}

std::vector<Transform> training_transforms(const Preprocessing& preprocessing, const Job& job) {
  const auto least_area = job.get<double>("augment.crop");
  std::vector<Transform> transforms =
      least_area < 1 ? std::vector{random_view_of(preprocessing, least_area)} : centre_view_of(preprocessing);
  if (job.get<bool>("augment.flip")) transforms.emplace_back(RandomHorizontalFlip());
  if (const auto change = job.get<double>("augment.color"); change > 0) {
    if (preprocessing.channels != 3) job.refuse("augment.color", "the model takes grey pictures");
    const Interval factors{1 - change, 1 + change};
    transforms.emplace_back(ColorJitter{factors, factors, factors});
  }
  return ending_in_channel_order(std::move(transforms), preprocessing);
}

}  // namespace lockstep::jobs
