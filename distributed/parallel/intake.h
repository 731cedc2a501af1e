#pragma once

#include <vector>

#include <lockstep/distributed/parallel/buckets.h>
#include <lockstep/distributed/parallel/figure.h>

namespace lockstep::detail {

/// Throws if `gradient`, which may be undefined, is sparse.
void check_dense(const Slot& slot, const at::Tensor& gradient);

/// A gradient that autograd has made, and its place in a bucket.
struct Arrival {
  at::Tensor gradient;
  at::Tensor place;
  bool adds;  ///< Whether the place holds an earlier gradient of the step.
};

/// How a micro-batch's gradients enter the step's sums. Autograd never sees it.
struct Weighting {
  Figure factor = 1;

  /// If 0, they are dropped: a mean over nothing can have a gradient of NaN, which a factor of 0 does not cancel.
  Figure counts = 1;
};

/// On the host, in one pass. The gradient may have been computed in its place.
void store_arrival(const Arrival& arrival, const Figure& factor);

/// Stores one bucket's arrivals with a few kernels for all, where one for each would leave a GPU waiting for the host.
/// `is_fresh` says that nothing else in the bucket has to be kept.
void store_arrivals(const Bucket& bucket, const std::vector<Arrival>& arrivals, const Weighting& weighting,
                    bool is_fresh);

}  // namespace lockstep::detail
