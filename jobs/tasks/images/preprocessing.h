#pragma once

#include <array>
#include <string>
#include <vector>

#include <lockstep/data/transforms.h>
#include <lockstep/jobs/job.h>

namespace lockstep::jobs {

/// How a picture becomes a model's input, as python/lockstep_jobs/image_preprocessing.py describes it.
struct Preprocessing {
  int64_t channels = 3;

  /// Heights and widths: that of the input, and that to which a picture is resized before its centre is cropped.
  std::array<int64_t, 2> size{};
  std::array<int64_t, 2> resize{};

  /// Whether the proportions are kept, so that the resized picture covers `resize`.
  bool keeps_proportions = false;
  std::string interpolation = "bilinear";

  /// Where the centre lies between two pixels, torchvision starts at an even one, and transformers at the first.
  bool crop_rounds_down = false;
  bool reverses_channels = false;

  /// Of values from 0 to 1.
  std::vector<double> mean = {};
  std::vector<double> std = {};
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Preprocessing, channels, size, resize, keeps_proportions, interpolation,
                                   crop_rounds_down, reverses_channels, mean, std)

/// All but the normalisation.
std::vector<Transform> validation_transforms(const Preprocessing& preprocessing);

/// With the augmentation that the job's keys ask for.
std::vector<Transform> training_transforms(const Preprocessing& preprocessing, const Job& job);

}  // namespace lockstep::jobs
