#pragma once

#include <memory>
#include <vector>

#include <lockstep/core/exact_sum.h>
#include <lockstep/distributed/arithmetic/shard_math.h>

namespace lockstep::detail {

/// The value of each sum over all ranks. A collective.
std::vector<double> sums_over_ranks(const World& world, const std::vector<ExactSum>& own);

/// With the updates of `usual`, which treat each element by itself, and a norm in which the shards' cuts cannot show.
/// The step's numbers are on the host.
std::unique_ptr<ShardMath> make_exact_math(std::unique_ptr<ShardMath> usual, const GradientStore& gradients);

}  // namespace lockstep::detail
