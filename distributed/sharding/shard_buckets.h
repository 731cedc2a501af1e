#pragma once

#include <memory>

#include <lockstep/distributed/sharding/parameter_shards.h>
#include <lockstep/distributed/step/buckets.h>

namespace lockstep::detail {

/// Turns the whole parameters of `memory` into sharded ones on `device`, which leaves each owner its shard of rank 0's
/// values. It holds one whole bucket at a time. Null if there are no buckets. A collective.
std::shared_ptr<ParameterShards> shard_buckets(Buckets& memory, at::Device device,
                                               const ParameterShards::Options& options);

}  // namespace lockstep::detail
