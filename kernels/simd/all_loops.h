#pragma once

#include <lockstep/kernels/simd/attention_loops.h>
#include <lockstep/kernels/simd/batch_norm_loops.h>
#include <lockstep/kernels/simd/loops.h>
#include <lockstep/kernels/simd/row_loops.h>
#include <lockstep/kernels/simd/windows_loops.h>
#include <lockstep/kernels/simd/winograd_loops.h>

namespace lockstep::detail::simd::HWY_NAMESPACE {

inline constexpr Loops kLoops{kLanes,
                              multiply,
                              multiply<BFloat16>,
                              multiply<Float16>,
                              gelu,
                              gelu_backward,
                              largest,
                              exponentials,
                              attend,
                              attend_backward,
                              copy_patches,
                              add_patches,
                              find_maxima,
                              add_rows,
                              to_planes,
                              from_planes,
                              add_centred_products,
                              batch_norm_backward,
                              {rms_norm, rms_norm_backward},
                              {rotation, rotation_backward},
                              {gate<silu_curve>, gate_backward<silu_curve>},
                              {gate<gelu_curve>, gate_backward<gelu_curve>}};

}  // namespace lockstep::detail::simd::HWY_NAMESPACE
