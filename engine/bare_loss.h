#pragma once

#include <lockstep/distributed/data_parallel.h>

namespace lockstep::detail {

/// How much a share's loss counts that a program has given without a weight. That is by `rows`, unless its autograd
/// graph shows better: LibTorch's mean cross entropy counts by what it has divided by, and for a sum or a sum over a
/// count, which are no means over the rows, it throws.
Weight weight_of_bare_loss(const at::Tensor& loss, int64_t rows);

}  // namespace lockstep::detail
