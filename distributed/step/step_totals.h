#pragma once

#include <vector>

#include <lockstep/distributed/step/device_scalar.h>
#include <lockstep/distributed/world.h>

namespace lockstep::detail {

/// A weight and a weighted loss: a micro-batch's, this rank's so far, or those of all ranks.
struct StepTotals {
  DeviceScalar weight;
  DeviceScalar weighted_loss;  ///< 0 without weight.

  void add(const StepTotals& micro_batch);

  /// NaN without weight.
  [[nodiscard]] DeviceScalar mean_loss() const;

  // The sums over all ranks, which also add up `counts` in place. Both are collectives.

  [[nodiscard]] StepTotals sum_on_host(const World& world, std::vector<double>& counts) const;

  /// The loss stays on the device, and so does the weight unless every rank's host knows its own.
  [[nodiscard]] StepTotals sum_on_device(const World& world, std::vector<double>& counts) const;
};

/// The sum of the ranks' weights, which is pending if any is. A collective.
[[nodiscard]] DeviceScalar sum_weights(const World& world, const DeviceScalar& weight);

}  // namespace lockstep::detail
