#pragma once

#include <ATen/core/Tensor.h>

#include <lockstep/distributed/backends/collectives.h>

namespace lockstep::detail {

/// The memory of a contiguous tensor.
inline Buffer buffer_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.numel(), tensor.scalar_type()};
}

/// A contiguous tensor's elements in one dimension, outside autograd.
inline at::Tensor flat_view(const at::Tensor& tensor) {
  return tensor.detach().as_strided({tensor.numel()}, {1});
}

inline at::Tensor part_of(const at::Tensor& whole, const Partition& parts, int part) {
  return flat_view(whole).narrow(0, parts.start(part), parts.length(part));
}

/// The operations of Collectives, with the same contracts, on contiguous tensors. On a GPU they are ordered like any
/// other work on the current stream, and may return before they are done.
class TensorCollectives {
 public:
  virtual ~TensorCollectives() = default;

  virtual void all_reduce(const at::Tensor& tensor, Reduction reduction) = 0;
  virtual void reduce(const at::Tensor& tensor, Reduction reduction, int root) = 0;
  virtual void broadcast(const at::Tensor& tensor, int root) = 0;
  virtual void reduce_scatter(const at::Tensor& whole, const Partition& parts, Reduction reduction) = 0;
  virtual void all_gather(const at::Tensor& whole, const Partition& parts) = 0;
  virtual void gather(const at::Tensor& own, const at::Tensor& whole, const Partition& parts, int root) = 0;

  /// The parts are equal.
  virtual void scatter(const at::Tensor& own, const at::Tensor& whole, const Partition& parts, int root) = 0;
};

/// Carries tensors over `host`. Those on a GPU are copied there and back, for which the calling thread waits.
std::unique_ptr<TensorCollectives> through_host(Collectives& host);

}  // namespace lockstep::detail
