#pragma once

#include <memory>

#include <lockstep/distributed/arithmetic/shard_math.h>
#include <lockstep/distributed/step/gradient_sum.h>

namespace lockstep::detail {

/// For exact mode. In each round, every rank's gradient goes to the ranks that keep its sums, who add them in rank
/// order. So each element is ((0 + piece 0) + piece 1) + ..., whoever computed those. A sum that starts at 0 is never
/// -0, so a filler's zeroes change no bit.
///
/// Backward waits while more than `most_in_flight` buckets are on their way.
std::unique_ptr<GradientSum> make_ordered_sum(GradientStore& gradients, const ShardMath& math, Precision compression,
                                              size_t most_in_flight);

}  // namespace lockstep::detail
