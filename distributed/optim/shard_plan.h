#pragma once

#include <map>
#include <optional>
#include <vector>

#include <lockstep/distributed/optim/sharded_optimizer.h>
#include <lockstep/distributed/step/buckets.h>
#include <lockstep/distributed/step/shard_update.h>

namespace lockstep::detail {

/// One parameter of a sharded optimizer: which rank updates which of its elements, and this rank's state for them.
struct Shard {
  size_t slot;
  size_t group;
  Partition parts;  ///< Of the slot's elements, in the order of memory.
  std::optional<int>
      owner;  ///< If the rule needs whole parameters, the rank that has all of `parts`. No fused one does.
  ShardState state;
  bool has_master = false;  ///< The same on all ranks, unlike whether they have made room for one.

  /// Makes any of the state that is still missing, as zeroes: the master weights, and so many tensors.
  void allocate(const Slot& place, int rank, size_t tensors);
};

/// A parameter is divided as its bucket is. Whole ones are dealt out so that each rank has about as many elements.
std::vector<Shard> plan_shards(const Buckets& memory, const std::vector<RuleGroup>& groups,
                               const std::map<size_t, size_t>& group_of_slot, bool keeps_rules_uncut);

}  // namespace lockstep::detail
