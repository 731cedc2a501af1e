#pragma once

// These tests run on real GPUs and on the simulated one, which also reports any access that lacks a wait.

#include <cstdint>

#include "simulated_gpu/simulated_gpu.h"
#include "support/testing.h"

#define SKIP_UNLESS_SIMULATED() \
  if (!simulated::is_active()) GTEST_SKIP() << "it reads the simulated GPU's counters"

namespace lockstep::testing {

/// Keeps the current stream busy for about so long, and returns at once.
void keep_gpu_busy(double milliseconds);

/// How far a time may be from `milliseconds`: not at all on the simulated GPU.
inline double slack_for(double milliseconds) {
  return simulated::is_active() ? 1e-6 : 2 + milliseconds / 2;
}

}  // namespace lockstep::testing
