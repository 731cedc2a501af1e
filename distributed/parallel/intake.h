#pragma once

#include <vector>

#include <lockstep/distributed/parallel/buckets.h>

namespace lockstep::detail {

/// Throws if `gradient`, which may be undefined, is sparse.
void check_dense(const Slot& slot, const at::Tensor& gradient);

/// A gradient that autograd has made, and its place in a bucket.
struct Arrival {
  at::Tensor gradient;
  at::Tensor place;
  bool adds;  ///< Whether the place holds an earlier gradient of the step.
};

/// Stores one bucket's arrivals with a few kernels for all, where one for each would leave a GPU waiting for the host.
///
/// They count as zeroes if `is_void` is defined and true: a mean over nothing can have a gradient of NaN, which a
/// weight of 0 does not cancel. `is_fresh` says that nothing else in the bucket has to be kept.
void store_arrivals(const Bucket& bucket, const std::vector<Arrival>& arrivals, const at::Tensor& is_void,
                    bool is_fresh);

}  // namespace lockstep::detail
