#pragma once

// Those of torchvision, with its defaults. They draw only from the sample's own random stream.

#include <functional>
#include <vector>

#include <lockstep/core/sample_random.h>
#include <lockstep/data/image.h>

namespace lockstep {

/// One of those below, or a function of your own. To change the pixels, assign the image a new one.
using Transform = std::function<void(Image& image, SampleRandom& random)>;

/// The image's pixels after each of `transforms` in turn.
at::Tensor apply_transforms(const std::vector<Transform>& transforms, Image image, SampleRandom& random);

struct ImageSize {
  ImageSize(int64_t side) : height(side), width(side) {}  // NOLINT(google-explicit-constructor)
  ImageSize(int64_t rows, int64_t columns) : height(rows), width(columns) {}

  int64_t height;
  int64_t width;
};

/// Values are drawn evenly from it.
struct Interval {
  double least;
  double most;
};

/// To just this size.
struct ResizeTo {
  ImageSize size;
  Interpolation interpolation = Interpolation::Bilinear;

  void operator()(Image& image, SampleRandom& random) const;
};

/// Keeps the proportions.
struct Resize {
  int64_t shorter_side;
  Interpolation interpolation = Interpolation::Bilinear;

  void operator()(Image& image, SampleRandom& random) const;
};

/// Pads a smaller image with 0.
struct CenterCrop {
  ImageSize size;

  void operator()(Image& image, SampleRandom& random) const;
};

struct RandomCrop {
  ImageSize size;

  /// Of 0, on each side. The image must then be large enough.
  int64_t padding = 0;

  void operator()(Image& image, SampleRandom& random) const;
};

struct RandomResizedCrop {
  ImageSize size;

  /// The crop's share of the area, and its width over its height.
  Interval scale{0.08, 1};
  Interval ratio{3.0 / 4, 4.0 / 3};
  Interpolation interpolation = Interpolation::Bilinear;

  [[nodiscard]] Region choose(int64_t height, int64_t width, SampleRandom& random) const;
  void operator()(Image& image, SampleRandom& random) const;
};

struct RandomHorizontalFlip {
  double probability = 0.5;

  void operator()(Image& image, SampleRandom& random) const;
};

struct RandomVerticalFlip {
  double probability = 0.5;

  void operator()(Image& image, SampleRandom& random) const;
};

/// For RGB in uint8. The changes come in a random order.
struct ColorJitter {
  /// Factors, such as `{0.6, 1.4}` for torchvision's 0.4.
  Interval brightness{1, 1};
  Interval contrast{1, 1};
  Interval saturation{1, 1};

  /// Turns of the colour wheel, from -0.5 to 0.5.
  Interval hue{0, 0};

  void operator()(Image& image, SampleRandom& random) const;
};

struct RandomErasing {
  double probability = 0.5;

  /// The rectangle's share of the area, and its height over its width.
  Interval scale{0.02, 0.33};
  Interval ratio{0.3, 3.3};

  /// One value, or one for each channel. torchvision erases after normalising, where its 0 is the mean colour.
  std::vector<double> fill{0};

  void operator()(Image& image, SampleRandom& random) const;
};

}  // namespace lockstep
