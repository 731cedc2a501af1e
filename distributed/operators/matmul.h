#pragma once

#include <cstdint>

namespace lockstep::detail {

/// Decides, for the whole process, whose kernels compute float32 `mm` and `addmm` on the CPU, and so `Linear` and its
/// gradients. MKL does not use AVX-512 on AMD processors, so there the oneDNN inside LibTorch takes over.
/// LOCKSTEP_MATMUL, set to `libtorch` or `onednn`, overrides that. Only the first call counts.
void choose_matmul();

/// How many products oneDNN has computed for this thread.
inline thread_local int64_t onednn_products = 0;

}  // namespace lockstep::detail
