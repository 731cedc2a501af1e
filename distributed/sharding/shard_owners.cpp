#include <lockstep/distributed/sharding/shard_owners.h>

#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep::detail {

ShardOwners::ShardOwners(const World& world, bool within_node) : rank_(world.rank()), size_(world.size()) {
  if (!within_node || world.node_count() == 1) return;
  const auto& nodes = Dispatch::group(world).layout().ranks_of_node;
  const auto [smallest, largest] = std::ranges::minmax_element(nodes, {}, &std::vector<int>::size);
  if (smallest->size() != largest->size()) {
    fail("shard_within_node needs the same number of ranks on each node, but the node of rank ", smallest->front(),
         " has ", smallest->size(), " and that of rank ", largest->front(), " has ", largest->size());
  }
  rank_ = world.local_rank();
  size_ = world.local_size();
  are_repeats_ = nodes[world.node()].front() != 0;
  node_ = Dispatch::shared_group(world.split(world.node()));
  same_shard_ = Dispatch::shared_group(world.split(rank_));
}

TensorCollectives& ShardOwners::collectives(const Group& all, const Call& call) const {
  return (node_ ? *node_ : all).tensor_collectives_for(call);
}

at::Tensor ShardOwners::sum_own_part(const Group& all, const Call& call, const at::Tensor& gradients,
                                     const Partition& parts, Precision compression) const {
  const at::Tensor sent = gradients.to(travelling_type(gradients.scalar_type(), compression));
  collectives(all, call).reduce_scatter(sent, parts, {});
  at::Tensor own = part_of(sent, parts, rank_);
  if (same_shard_ && own.numel() > 0) same_shard_->tensor_collectives_for(call).all_reduce(own, {});
  return own;
}

}  // namespace lockstep::detail
