#pragma once

#include <memory>

#include <lockstep/distributed/step/gradient_store.h>
#include <lockstep/distributed/step/step_scale.h>

namespace lockstep::detail {

/// Puts autograd's gradients into their slots, times their weight. A step's first gradient of a slot replaces what is
/// there, which spares clearing it, and later ones are added.
class GradientWriter {
 public:
  virtual ~GradientWriter() = default;

  /// The slot's memory, if the product of two matrices seems to be its gradient and can be computed there.
  [[nodiscard]] virtual at::Tensor lend_for(size_t /*slot*/, const at::Tensor& /*left*/, const at::Tensor& /*right*/) {
    return {};
  }

  /// The write may wait for the `flush` of the slot's bucket.
  virtual void write(size_t slot, const at::Tensor& gradient, const Weighting& weighting) = 0;
  virtual void flush(size_t /*bucket*/, const Weighting& /*weighting*/) {}

  /// At the end of a backward pass, also of one that threw. It lets go of all that belongs to autograd.
  virtual void release() = 0;
};

/// For the CPU. It writes each gradient at once, while that is still in the cache.
std::unique_ptr<GradientWriter> make_direct_writer(GradientStore& gradients);

/// For a GPU. It writes a bucket's gradients with a few kernels for all, where one for each would leave the GPU waiting
/// for the host.
std::unique_ptr<GradientWriter> make_batched_writer(GradientStore& gradients);

}  // namespace lockstep::detail
