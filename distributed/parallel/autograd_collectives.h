#pragma once

#include <lockstep/distributed/step/device_scalar.h>
#include <lockstep/distributed/world.h>

// Collectives within autograd. The backward pass of a model that holds collectives keeps the ranks' gradients in
// proportion to their weights. That of any other starts from 1, yet may pass through one, as a GAN's generator does.

namespace lockstep::detail {

/// While it lives, this thread's gradients still lack `weight`, which must outlive it.
class UnweightedBackward {
 public:
  explicit UnweightedBackward(const DeviceScalar* weight);
  UnweightedBackward(const UnweightedBackward&) = delete;
  UnweightedBackward& operator=(const UnweightedBackward&) = delete;
  ~UnweightedBackward();

 private:
  const DeviceScalar* outer_;
};

/// The sum of the ranks' gradients, each as much as its rank's loss counts, in at least float32. A collective.
at::Tensor sum_gradients(const World& world, const at::Tensor& gradient);

/// For a program's own collective on `tensor`. Throws if it would lose a gradient, or its weight.
void check_use_with_autograd(const at::Tensor& tensor, Operation operation);

}  // namespace lockstep::detail
