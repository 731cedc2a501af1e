#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

#include <lockstep/core/error.h>

namespace lockstep {

/// Loaders stack these into a Batch whose inputs are channels-last, as the pixels come from their files.
struct ImageSample {
  at::Tensor image;  ///< [channels, height, width]
  int64_t label = 0;
};

/// Throw it for a sample that is to be left out. That rank's share of the batch is then one row shorter, and the ranks
/// stay in step.
class SkipSample : public Error {
 public:
  using Error::Error;
};

}  // namespace lockstep
