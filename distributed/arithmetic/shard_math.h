#pragma once

#include <memory>
#include <span>
#include <vector>

#include <lockstep/distributed/step/gradient_store.h>
#include <lockstep/distributed/step/shard_update.h>
#include <lockstep/distributed/step/step_scale.h>

namespace lockstep::detail {

/// The arithmetic on this rank's shards, and on the step's numbers. This class uses our own loops over host memory.
class ShardMath {
 public:
  explicit ShardMath(const GradientStore& gradients) : gradients_(gradients) {}
  virtual ~ShardMath() = default;

  /// From a tensor of one element. It stays on the device if the step is computed there.
  [[nodiscard]] virtual DeviceScalar scalar_of(const at::Tensor& number) const { return number.item<double>(); }

  /// The totals of all ranks, which also add up `counts` in place. A collective.
  [[nodiscard]] virtual StepTotals sum_totals(const StepTotals& own, std::vector<double>& counts) const {
    return own.sum_on_host(world(), counts);
  }

  /// Of all ranks' shards of the gradients, which must be reduced. It is summed in float64, so for narrower types it is
  /// finite exactly if every element is. A collective.
  [[nodiscard]] virtual DeviceScalar sum_of_squares() const;

  /// Updates this rank's shards, in its own replica.
  virtual void update(std::span<const FusedShard> shards, StepScale& scale) const;

 protected:
  [[nodiscard]] const GradientStore& gradients() const { return gradients_; }
  [[nodiscard]] const Buckets& memory() const { return gradients_.memory(); }
  [[nodiscard]] const World& world() const { return memory().world; }

  /// This rank's part of the whole gradient, in the model's order. It has none if it only repeats another's shards.
  [[nodiscard]] std::vector<at::Tensor> own_gradients() const;

 private:
  const GradientStore& gradients_;
};

/// With ATen's operators, on any device, and without making the host wait for it.
std::unique_ptr<ShardMath> make_aten_math(const GradientStore& gradients);

/// What an update may do in the other ranks' buckets, if those are shared.
struct PeerAccess {
  /// If not empty, the gradient is the sum of every rank's, each times its factor. Otherwise it is this rank's.
  std::span<const double> factors;

  /// Whether the new values go to every replica.
  bool writes_replicas = false;
};

/// Updates this rank's shard in one pass over its memory, with the gradient times `scale`.
void update_on_host(const Buckets& memory, int rank, const FusedShard& shard, double scale, const PeerAccess& peers);

}  // namespace lockstep::detail
