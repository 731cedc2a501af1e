#pragma once

#include <functional>

#include <lockstep/distributed/parallel/buckets.h>
#include <lockstep/distributed/parallel/figure.h>

namespace lockstep::detail {

/// The sum of the squares in the gradient slots that `counts` picks. Each rank reads its own part, which must be
/// reduced. It is summed in float64, so for narrower types it is finite exactly if every element is. A collective.
Figure sum_squared_gradients(const World& world, const Buckets& memory, const std::function<bool(size_t slot)>& counts);

}  // namespace lockstep::detail
