#pragma once

#include <array>
#include <cstdint>

#include <lockstep/kernels/fusions.h>
#include <lockstep/kernels/simd/loops.h>

namespace lockstep::detail {

inline constexpr size_t kMostFusedInputs = 3;

/// How an input takes part. The first has the result's shape.
enum class RowInput : uint8_t {
  Rows,        ///< It has the sizes and strides of the first.
  LinearRows,  ///< The same, but no gradient depends on its values, so it is not kept.
  Weight,      ///< One row for all.
  Table,       ///< Its rows may be broadcast, and it has no gradient.
};

/// A chain that is computed a row at a time.
struct RowFusion {
  simd::RowLoops simd::Loops::* loops;
  std::array<RowInput, kMostFusedInputs> inputs;
  float constant = 0;
};

/// Computes the chain with the fusion's loops, and records that for autograd. Undefined if they do not suit the inputs.
/// A backward pass that they do not suit differentiates the chain as `written`.
at::Tensor try_row_fusion(const RowFusion& fusion, at::TensorList inputs, const TensorFunction& written);

}  // namespace lockstep::detail
