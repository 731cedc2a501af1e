#pragma once

#include <lockstep/core/error.h>

namespace lockstep {

/// Training has led to NaN or infinity, and the checkpoints from before are intact. An engine's `run` throws it on all
/// ranks together, so a program may catch it there and go on.
class Diverged : public Error {
 public:
  using Error::Error;
};

}  // namespace lockstep
