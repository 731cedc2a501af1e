#include <lockstep/distributed/optim/shard_plan.h>

#include <algorithm>

#include <lockstep/distributed/arithmetic/host_loops.h>

namespace lockstep::detail {

void Shard::allocate(const Slot& place, int rank, size_t tensors) {
  const at::Tensor& like = place.own_parameter;
  const auto zeroes = [&] { return like.new_zeros({parts.length(rank)}, moment_type(like.scalar_type())); };
  while (state.tensors.size() < tensors) state.tensors.push_back(zeroes());
  if (like.element_size() < 4 && !state.master.defined()) state.master = zeroes();
}

std::vector<Shard> plan_shards(const Buckets& memory, const std::vector<RuleGroup>& groups,
                               const std::map<size_t, size_t>& group_of_slot, bool keeps_rules_uncut) {
  std::vector<Shard> shards;
  shards.reserve(group_of_slot.size());
  std::vector<Shard*> whole;
  for (const auto& [slot, group] : group_of_slot) {
    shards.push_back({slot, group, memory.slots[slot].shards});
    const AnyRule& rule = *groups[group].rule;
    if (rule.needs_whole_parameters() || (keeps_rules_uncut && !rule.fused_step(1))) whole.push_back(&shards.back());
  }

  std::ranges::stable_sort(whole, std::greater(), [](const Shard* shard) { return shard->parts.total(); });
  const int ranks = memory.owners.size();
  std::vector<int64_t> loads(ranks);
  for (Shard* const shard : whole) {
    const auto owner = static_cast<int>(std::ranges::min_element(loads) - loads.begin());
    std::vector<int64_t> lengths(ranks);
    lengths[owner] = shard->parts.total();
    loads[owner] += lengths[owner];
    shard->owner = owner;
    shard->parts = Partition::of_lengths(lengths);
  }
  return shards;
}

}  // namespace lockstep::detail
