#pragma once

#include <vector>

#include <lockstep/distributed/parallel/figure.h>
#include <lockstep/distributed/world.h>

namespace lockstep::detail {

/// A weight and a weighted loss: a micro-batch's, this rank's so far, or those of all ranks.
struct Tally {
  Figure weight;
  Figure weighted_loss;  ///< 0 without weight.

  void add(const Tally& micro_batch);

  /// NaN without weight.
  [[nodiscard]] Figure mean_loss() const;

  /// The sum over all ranks, which also add up `counts` in place. A collective. With `may_be_pending`, which is the
  /// same on all ranks, the loss is summed on the device, and so is the weight unless every rank knows its own.
  [[nodiscard]] Tally combine(const World& world, std::vector<double>& counts, bool may_be_pending) const;
};

/// The mean of the ranks' weights, which is pending if any is. A collective.
[[nodiscard]] Figure mean_over_ranks(const World& world, const Figure& weight);

}  // namespace lockstep::detail
