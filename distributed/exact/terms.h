#pragma once

#include <string>

#include <c10/core/Device.h>

#include <lockstep/distributed/options.h>

namespace lockstep::detail {

/// All that two ranks, or two runs, must share to compute a piece alike: its size, the threads, the releases and the
/// kind of processor. Throws for options that cannot be exact.
std::string exact_terms_of(const WorldOptions& options, c10::Device device);

}  // namespace lockstep::detail
