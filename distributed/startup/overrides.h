#pragma once

#include <lockstep/core/environment.h>
#include <lockstep/kernels/choice.h>

namespace lockstep::detail {

/// The environment variables that override Lockstep's choice of kernels. Making one reads them, and throws for a
/// mistake.
struct Overrides {
  KernelChoice kernels = chosen_kernels();
  bool updates_through_aten = Environment().choice("LOCKSTEP_UPDATE", {"auto", "aten"}) == 1;
};

}  // namespace lockstep::detail
