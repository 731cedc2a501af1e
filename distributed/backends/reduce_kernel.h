#pragma once

#include <span>

#include <lockstep/distributed/backends/buffer.h>
#include <lockstep/distributed/options.h>

namespace lockstep::detail {

struct Reduction {
  ReduceOp op = ReduceOp::Sum;
  int mean_of = 1;  ///< What a Mean divides by. A stage that sees only some of the ranks still divides by them all.
};

bool can_reduce(c10::ScalarType type, ReduceOp op);

/// Combines `sources` element by element, in their order, into `result`, which may be one of them. 16-bit floats are
/// combined as float32 and rounded once, integers wrap, and NaN spreads through Min and Max too. Each of `copies`,
/// which may be sources as well, receives the result.
void reduce_into(const Buffer& result, std::span<const std::byte* const> sources, Reduction reduction,
                 std::span<std::byte* const> copies = {});

}  // namespace lockstep::detail
