#pragma once

#include <memory>

#include <lockstep/distributed/arithmetic/shard_math.h>
#include <lockstep/distributed/step/gradient_sum.h>
#include <lockstep/distributed/step/parameter_store.h>

// The parts of a step for a model whose gradients, and perhaps parameters, are divided among the ranks.

namespace lockstep::detail {

/// Each rank keeps its shard of rank 0's values, and a bucket is gathered when an operator uses it. A collective.
std::unique_ptr<ParameterStore> make_sharded_parameters(Buckets& memory, bool gathers_ahead);

/// Each rank keeps its shard of the gradients. A whole bucket has memory only from its first gradient to its last, in
/// each micro-batch, and when the program reads `.grad()`.
std::unique_ptr<GradientStore> make_transient_gradients(Buckets& memory);

/// Adds each bucket to the sums that the ranks keep of their shards, in every micro-batch. A collective.
std::unique_ptr<GradientSum> make_scattered_sum(GradientStore& gradients, const ShardMath& math, Precision compression);

}  // namespace lockstep::detail
