#include <lockstep/distributed/step/updater.h>

#include <lockstep/distributed/collectives/agreement.h>
#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep::detail {

/// The arithmetic runs between collectives, so an error in a rule is its rank's own, and no failure of the transport.
void Updater::update(const ShardUpdate& update, StepScale& scale) {
  agree_on(update, [](Collectives& /*ranks*/) {}, parameters_.first_call(update));
  sum_.complete_shards("the optimizer's step");
  parameters_.publish(update, [&](const std::vector<at::Tensor>& whole) {
    std::vector<at::Tensor> gathered = gather_on_owners(memory_, update, &Slot::own_gradient);
    const Span span(SpanKind::Compute, "update");
    const DeviceScalar factor = update.by_rule.empty() ? 1 : scale.factor();
    for (size_t i = 0; i < update.by_rule.size(); ++i) {
      const RuleShard& shard = update.by_rule[i];
      const Slot& slot = memory_.slots[shard.slot];
      const at::Tensor gradient = shard.owner ? std::exchange(gathered[i], {}) : slot.own_gradient;
      if (gradient.numel() > 0) shard.apply(shard.owner ? whole[i] : slot.own_parameter, factor.times(gradient));
    }
    math_.update(update.fused, scale);
  });
}

void Updater::agree_on(const ShardUpdate& update, const std::function<void(Collectives&)>& then,
                       const std::optional<Call>& next) const {
  Consensus all{update.fingerprint};
  const auto work = [&](Group& group, const Call& call) {
    if (next) group.announce(*next);
    group.checked_call(call, merging(all),
                       [&](Collectives& ranks) { all.differs ? group.withdraw_announcement() : then(ranks); });
  };
  const World ranks = memory_.world.labelled("the optimizer's step");
  Dispatch::run(ranks, Plan{Call{.operation = Operation::Update}, work});
  if (!all.differs) return;
  const std::vector<uint64_t> fingerprints = ranks.all_gather(update.fingerprint);
  std::vector<int> dissenters = all_ranks(ranks.size());
  std::erase_if(dissenters, [&](int rank) { return fingerprints[rank] == fingerprints.front(); });
  fail("the optimizer's options, groups or cleared gradients on ", name_ranks(dissenters),
       " differ from those on rank 0. Change them, the learning rate included, on every rank");
}

std::vector<at::Tensor> gather_on_owners(const Buckets& memory, const ShardUpdate& update, at::Tensor Slot::* own) {
  const std::vector<RuleShard>& shards = update.by_rule;
  std::vector<at::Tensor> gathered(shards.size());
  if (!update.has_owners()) return gathered;
  for (size_t i = 0; i < shards.size(); ++i) {
    const Slot& slot = memory.slots[shards[i].slot];
    if (shards[i].owner)
      gathered[i] = (slot.*own).new_empty({shards[i].owner == memory.owners.rank() ? slot.length : 0});
  }
  memory.exchange(Operation::Gather, "the update of whole parameters", [&](TensorCollectives& ranks) {
    for (size_t i = 0; i < shards.size(); ++i) {
      const Slot& slot = memory.slots[shards[i].slot];
      if (shards[i].owner && slot.length > 0) ranks.gather(slot.*own, gathered[i], slot.shards, *shards[i].owner);
    }
  });
  return gathered;
}

}  // namespace lockstep::detail
