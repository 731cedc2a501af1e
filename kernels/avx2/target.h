#pragma once

// The kernels of this folder know nothing of tensors, run on one thread, and may be called only on a processor with
// AVX2 and FMA.

/// Set on each function rather than on the file, so that no inline function of the standard library is compiled for
/// AVX2 and then chosen by the linker for the whole program.
#define LOCKSTEP_AVX2 __attribute__((target("avx2,fma")))
#define LOCKSTEP_AVX2_INLINE LOCKSTEP_AVX2 __attribute__((always_inline)) inline
