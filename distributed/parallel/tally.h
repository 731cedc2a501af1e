#pragma once

#include <vector>

#include <lockstep/distributed/parallel/figure.h>
#include <lockstep/distributed/world.h>

namespace lockstep::detail {

/// A step's weight and weighted loss: this rank's so far, or those of all ranks.
struct Tally {
  Figure weight;
  Figure weighted_loss;

  /// With a weight of 0, the loss is ignored.
  void add(const Figure& mean_loss, const Figure& micro_batch_weight);

  /// NaN without weight.
  [[nodiscard]] Figure mean_loss() const;

  /// The sum over all ranks, which also add up `counts` in place. A collective. With `may_be_pending`, which is the
  /// same on all ranks, the loss is summed on the device, and so is the weight unless every rank knows its own.
  [[nodiscard]] Tally combine(const World& world, std::vector<double>& counts, bool may_be_pending) const;
};

}  // namespace lockstep::detail
