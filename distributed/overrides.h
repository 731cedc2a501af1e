#pragma once

#include <cstdint>

#include <lockstep/core/environment.h>

namespace lockstep::detail {

/// The environment variables that override Lockstep's choice of kernels. Making one reads them, and throws for a
/// mistake.
struct Overrides {
  enum class Operators : uint8_t { Auto, LibTorch, OneDnn, Avx2 };

  Operators operators =
      static_cast<Operators>(Environment().choice("LOCKSTEP_OPERATORS", {"auto", "libtorch", "onednn", "avx2"}));
  bool updates_through_aten = Environment().choice("LOCKSTEP_UPDATE", {"auto", "aten"}) == 1;
};

}  // namespace lockstep::detail
