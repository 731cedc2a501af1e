#pragma once

#include <memory>
#include <span>
#include <vector>

#include <lockstep/distributed/step/gradient_store.h>
#include <lockstep/distributed/step/shard_update.h>
#include <lockstep/distributed/step/step_scale.h>

namespace lockstep::detail {

/// The arithmetic on this rank's shards, and on the step's numbers.
class ShardMath {
 public:
  virtual ~ShardMath() = default;

  /// From a tensor of one element. It stays on the device if the step is computed there.
  [[nodiscard]] virtual DeviceScalar scalar_of(const at::Tensor& number) const = 0;

  /// The totals of all ranks, which also add up `counts` in place. A collective.
  [[nodiscard]] virtual StepTotals sum_totals(const StepTotals& own, std::vector<double>& counts) const = 0;

  /// Of all ranks' shards of the gradients, which must be reduced. It is summed in float64, so for narrower types it is
  /// finite exactly if every element is. A collective.
  [[nodiscard]] virtual DeviceScalar sum_of_squares() const = 0;

  /// Updates this rank's shards, in its own replica.
  virtual void update(std::span<const FusedShard> shards, StepScale& scale) const = 0;
};

/// With our own loops over host memory.
std::unique_ptr<ShardMath> make_host_math(const GradientStore& gradients);

/// With ATen's operators, on any device, and without making the host wait for it.
std::unique_ptr<ShardMath> make_aten_math(const GradientStore& gradients);

}  // namespace lockstep::detail
