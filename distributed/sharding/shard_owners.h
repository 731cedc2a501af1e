#pragma once

#include <memory>

#include <lockstep/core/precision.h>
#include <lockstep/distributed/backends/tensor_collectives.h>
#include <lockstep/distributed/collectives/call.h>
#include <lockstep/distributed/world.h>

namespace lockstep::detail {

/// The type in which gradients go between ranks.
inline at::ScalarType travelling_type(at::ScalarType type, Precision compression) {
  return type == at::kFloat ? scalar_type(compression) : type;
}

/// The ranks that divide one copy of a model's shards among them: all of a world, or this node's. It holds no World, so
/// the communication thread may own one.
class ShardOwners {
 public:
  /// A collective.
  ShardOwners(const World& world, bool within_node);

  /// This rank's place among them.
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// Whether they are another node's than rank 0's, and only repeat its shards.
  [[nodiscard]] bool are_repeats() const { return are_repeats_; }

  // For the body of a `call` of `all`, the world's group. Its gate is the only one, so that it meets every request.

  [[nodiscard]] TensorCollectives& collectives(const Group& all, const Call& call) const;

  /// Returns this rank's part of the sum of `gradients` over the whole world, in the type in which it travelled. That
  /// is in place, unless it is compressed.
  [[nodiscard]] at::Tensor sum_own_part(const Group& all, const Call& call, const at::Tensor& gradients,
                                        const Partition& parts, Precision compression) const;

 private:
  int rank_;
  int size_;
  bool are_repeats_ = false;

  // Null unless they are one node of several.
  std::shared_ptr<Group> node_;
  std::shared_ptr<Group> same_shard_;
};

}  // namespace lockstep::detail
