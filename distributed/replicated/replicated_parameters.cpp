#include <algorithm>
#include <set>

#include <lockstep/distributed/replicated/replicated_stores.h>

namespace lockstep::detail {
namespace {

/// From the model's start to its end, as forward tends to need them.
std::vector<size_t> buckets_to_gather(const Buckets& memory, const ShardUpdate& update) {
  std::set<size_t> buckets;
  for (const FusedShard& shard : update.fused) buckets.insert(memory.slots[shard.slot].bucket);
  for (const RuleShard& shard : update.by_rule) {
    if (!shard.owner) buckets.insert(memory.slots[shard.slot].bucket);
  }
  return {buckets.rbegin(), buckets.rend()};
}

}  // namespace

ReplicatedParameters::ReplicatedParameters(Buckets& memory, FlatMemory& flat) : memory_(memory) {
  for (size_t index = 0; index < memory.buckets.size(); ++index) {
    Bucket& bucket = memory.buckets[index];
    bucket.parameters = flat.take(bucket, bucket.parameters_by_rank);
    memory.set_own_parameters(index, part_of(bucket.parameters, bucket.shards, memory.owners.rank()));
  }
  for (const Slot& slot : memory.slots) {
    const at::Tensor place =
        slot.alias_in(memory.buckets[slot.bucket].parameters, strides_for(slot.parameter, memory.layout.channels_last));
    slot.parameter.set_data(place.copy_(slot.parameter.detach()));
  }
}

void ReplicatedParameters::publish(const ShardUpdate& update, const Arithmetic& arithmetic) {
  std::vector<at::Tensor> whole(update.by_rule.size());
  for (size_t i = 0; i < whole.size(); ++i) {
    const Slot& slot = memory_.slots[update.by_rule[i].slot];
    if (update.by_rule[i].owner) whole[i] = slot.part_of(memory_.buckets[slot.bucket].parameters);
  }
  arithmetic(whole);
  // Owners go first, or their buckets' all-gathers would bring the old values back.
  if (update.has_owners()) {
    memory_.exchange(Operation::Broadcast, kUpdatedParameters, [&](TensorCollectives& ranks) {
      for (size_t i = 0; i < whole.size(); ++i) {
        if (whole[i].defined() && whole[i].numel() > 0) ranks.broadcast(whole[i], *update.by_rule[i].owner);
      }
    });
  }
  if (const std::vector<size_t> buckets = buckets_to_gather(memory_, update); !buckets.empty()) all_gather(buckets);
}

std::optional<Call> ReplicatedParameters::first_call(const ShardUpdate& update) const {
  // A program's own rule can throw on one rank, which would then never come to a call that had been announced.
  if (update.fused.empty() || !update.by_rule.empty()) return std::nullopt;
  size_t first = 0;
  for (const FusedShard& shard : update.fused) first = std::max(first, memory_.slots[shard.slot].bucket);
  Call call = call_for(first);
  call.on_gpu = !memory_.world.device().is_cpu();
  return call;
}

void ReplicatedParameters::check_edits(ReplicaCheck& replicas, int ranks_with_edits) const {
  replicas.compare_if_due(memory_.world, ranks_with_edits);
}

void ReplicatedParameters::all_gather(const std::vector<size_t>& buckets) {
  memory_.exchange(Operation::AllGather, kUpdatedParameters, [&](TensorCollectives& ranks) {
    for (const size_t index : buckets)
      ranks.all_gather(memory_.buckets[index].parameters, memory_.buckets[index].shards);
  });
}

Call ReplicatedParameters::call_for(size_t /*bucket*/) const {
  return {.operation = Operation::AllGather, .label = Label(kUpdatedParameters)};
}

}  // namespace lockstep::detail
