#pragma once

/// Compiles a function, with all that it calls, once for each instruction set, and picks one when the program loads.
/// Files that use it are built without contraction into fused multiply-adds, so every version gives the same bits.
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define LOCKSTEP_SIMD_CLONES __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#elif defined(__x86_64__) && defined(__clang__)
#define LOCKSTEP_SIMD_CLONES __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define LOCKSTEP_SIMD_CLONES
#endif

/// Marks the helpers of such a function, which would otherwise be compiled for the oldest instruction set alone.
#define LOCKSTEP_SIMD_INLINE __attribute__((always_inline)) inline
