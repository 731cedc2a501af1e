#pragma once

#include <memory>
#include <vector>

#include <lockstep/distributed/sharding/parameter_shards.h>
#include <lockstep/distributed/step/buckets.h>

// Turning whole parameters into sharded ones. These are collectives, which hold one whole bucket at a time, and leave
// each owner its shard of rank 0's values.

namespace lockstep::detail {

/// While a model is being built, nothing stays gathered, and rank 0's edits count.
enum class ShardedUse : uint8_t { Building, Training };

/// Fills in the buckets' `own_parameters`. Null if there are no buckets.
std::shared_ptr<ParameterShards> shard_buckets(const World& world, const ShardOwners& owners,
                                               std::vector<Bucket>& buckets, const std::vector<Slot>& slots,
                                               const DataParallelOptions& options, at::Device device, ShardedUse use);

/// For parameters that have no place for a gradient: frozen ones, and those of a model that is not yet wrapped.
void shard_parameters(const World& world, const ShardOwners& owners, const std::vector<NamedTensor>& parameters,
                      DataParallelOptions options, at::Device device, ShardedUse use);

}  // namespace lockstep::detail
