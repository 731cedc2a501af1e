#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

// What a loss's autograd graph shows of how it was reduced over the samples.

namespace lockstep::detail {

enum class SummedTerm : uint8_t { None, Sum, SumOverTensor };

/// Looks among the terms that the loss adds up for one that is no mean. A term with a factor is passed over, since that
/// may be one over the rows, or the term a penalty on the parameters.
SummedTerm find_summed_term(const at::Tensor& loss);

/// What LibTorch's mean cross entropy has divided by. Undefined unless the loss is such a mean.
at::Tensor targets_counted_by(const at::Tensor& loss);

}  // namespace lockstep::detail
