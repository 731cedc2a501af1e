#define HWY_BASELINE_TARGETS (HWY_AVX3 | HWY_SCALAR)
#include <lockstep/kernels/simd/all_loops.h>

namespace lockstep::detail::simd {

const Loops* avx512_loops() {
  // Every processor with this part of AVX-512 has the others that Highway uses.
  return __builtin_cpu_supports("avx512vl") ? &N_AVX3::kLoops : nullptr;
}

}  // namespace lockstep::detail::simd
