#pragma once

#include <lockstep/distributed/world.h>

namespace lockstep {

/// All ranks' rows, joined in rank order, through which gradients flow back to the rank that each came from: for a
/// contrastive loss over the whole batch. Ranks may have different numbers of rows. It has no second derivative.
///
/// It is a collective, and so is its backward pass. Set `DataParallelOptions::holds_collectives` if a rank may have no
/// weight.
at::Tensor differentiable_all_gather(const World& world, const at::Tensor& rows);

}  // namespace lockstep
