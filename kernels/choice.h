#pragma once

#include <cstdint>

#include <lockstep/core/environment.h>

namespace lockstep::detail {

enum class KernelChoice : uint8_t { Auto, LibTorch, Avx2, Avx512 };

/// Reads LOCKSTEP_OPERATORS, and throws for a mistake.
inline KernelChoice chosen_kernels() {
  return static_cast<KernelChoice>(Environment().choice("LOCKSTEP_OPERATORS", {"auto", "libtorch", "avx2", "avx512"}));
}

}  // namespace lockstep::detail
