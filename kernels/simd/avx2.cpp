#define HWY_BASELINE_TARGETS (HWY_AVX2 | HWY_SCALAR)
#include <lockstep/kernels/simd/all_loops.h>

namespace lockstep::detail::simd {

const Loops* avx2_loops() {
  const bool runs = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  return runs ? &N_AVX2::kLoops : nullptr;
}

}  // namespace lockstep::detail::simd
