#include <lockstep/distributed/route/shard_exchange.h>

#include <algorithm>
#include <set>
#include <utility>

#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep::detail {
namespace {

void exchange_tensors(const World& world, Operation operation, const char* label,
                      const std::function<void(TensorCollectives&)>& body) {
  const auto work = [&](Group& group, const Call& call) { group.checked_tensor_call(call, {}, body); };
  Dispatch::run(world, Plan{Call{.operation = operation, .label = Label(label)}, work, world.device()});
}

}  // namespace

ShardExchange::ShardExchange(World world, const Buckets& memory, const ShardMath& math, Precision compression)
    : world_(std::move(world)), memory_(memory), math_(math), compression_(compression) {}

ShardExchange::~ShardExchange() {
  traffic_.abandon();
}

ShardExchange::MicroBatchPlan ShardExchange::begin_micro_batch(const Weighting& weighting, Reach /*reach*/,
                                                               bool /*is_whole_step*/) {
  return {weighting, true};
}

void ShardExchange::reduce(size_t bucket, Reach reach, bool in_background) {
  const Operation operation = reach == Reach::EveryRank ? Operation::AllReduce : Operation::ReduceScatter;
  const BucketTraffic::Shipment shipment{memory_.buckets[bucket], bucket, operation, compression_};
  in_background ? traffic_.send_in_background(world_, shipment) : BucketTraffic::send_now(world_, shipment);
}

StepTotals ShardExchange::finish_reductions(const StepTotals& own, Reach /*reach*/, std::vector<double>& counts) {
  StepTotals totals = math_.sum_totals(own, counts);
  traffic_.join();
  return totals;
}

void ShardExchange::abandon() noexcept {
  traffic_.abandon();
}

void ShardExchange::all_gather_gradients(const char* reader) {
  complete_shards(reader);
  exchange_tensors(world_, Operation::AllGather, reader, [&](TensorCollectives& ranks) {
    for (const Bucket& bucket : memory_.buckets) ranks.all_gather(bucket.gradients, bucket.shards);
  });
}

void ShardExchange::agree_on(const ShardUpdate& update, const std::function<void(Collectives&)>& then) const {
  uint64_t own = update.fingerprint;
  std::vector<int> dissenters;
  const auto work = [&](Group& group, const Call& call) {
    group.checked_call(call, Buffer::of_bytes(&own, sizeof(own)), [&](Collectives& ranks) {
      for (int rank = 1; rank < group.size(); ++rank) {
        if (group.attached_value<uint64_t>(rank) != group.attached_value<uint64_t>(0)) dissenters.push_back(rank);
      }
      if (dissenters.empty()) then(ranks);
    });
  };
  Dispatch::run(world_, Plan{Call{.operation = Operation::Update, .label = Label("the optimizer's step")}, work});
  if (!dissenters.empty()) {
    fail("the optimizer's options, groups or cleared gradients on ", name_ranks(dissenters),
         " differ from those on rank 0. Change them, the learning rate included, on every rank");
  }
}

/// The arithmetic runs between collectives, so an error in a rule is its rank's own, and no failure of the transport.
void ShardExchange::update(const ShardUpdate& update, StepScale& scale) {
  agree_on(update, [](Collectives& /*ranks*/) {});
  complete_shards("the optimizer's step");
  std::vector<at::Tensor> gathered = gather_on_owners(update.by_rule);
  {
    const Span span(SpanKind::Compute, "update");
    const DeviceScalar factor = update.by_rule.empty() ? 1 : scale.factor();
    for (size_t i = 0; i < update.by_rule.size(); ++i) {
      const RuleShard& shard = update.by_rule[i];
      const Slot& slot = memory_.slots[shard.slot];
      const at::Tensor gradient = shard.owner ? std::exchange(gathered[i], {}) : slot.own_gradient;
      if (gradient.numel() == 0) continue;
      shard.apply(shard.owner ? slot.part_of(memory_.buckets[slot.bucket].parameters) : slot.own_parameter,
                  factor.times(gradient));
    }
    math_.update(update.fused, scale);
  }
  all_gather_parameters(update);
}

/// For each shard with an owner, the whole gradient on that rank, and an empty tensor on the others.
std::vector<at::Tensor> ShardExchange::gather_on_owners(const std::vector<RuleShard>& shards) const {
  std::vector<at::Tensor> gathered(shards.size());
  if (std::ranges::none_of(shards, [](const RuleShard& shard) { return shard.owner.has_value(); })) return gathered;
  for (size_t i = 0; i < shards.size(); ++i) {
    const Slot& slot = memory_.slots[shards[i].slot];
    if (shards[i].owner)
      gathered[i] = slot.own_gradient.new_empty({shards[i].owner == world_.rank() ? slot.length : 0});
  }
  exchange_tensors(world_, Operation::Gather, "the gradients of whole parameters", [&](TensorCollectives& ranks) {
    for (size_t i = 0; i < shards.size(); ++i) {
      const Slot& slot = memory_.slots[shards[i].slot];
      if (shards[i].owner && slot.length > 0)
        ranks.gather(slot.own_gradient, gathered[i], slot.shards, *shards[i].owner);
    }
  });
  return gathered;
}

void ShardExchange::all_gather_parameters(const ShardUpdate& update) const {
  std::set<size_t> buckets;
  for (const FusedShard& shard : update.fused) buckets.insert(memory_.slots[shard.slot].bucket);
  exchange_tensors(world_, Operation::AllGather, "the updated parameters", [&](TensorCollectives& ranks) {
    // Owners go first, or their buckets' all-gathers would bring the old values back.
    for (const RuleShard& shard : update.by_rule) {
      const Slot& slot = memory_.slots[shard.slot];
      if (!shard.owner) {
        buckets.insert(slot.bucket);
      } else if (slot.length > 0) {
        ranks.broadcast(slot.part_of(memory_.buckets[slot.bucket].parameters), *shard.owner);
      }
    }
    for (const size_t index : buckets)
      ranks.all_gather(memory_.buckets[index].parameters, memory_.buckets[index].shards);
  });
}

}  // namespace lockstep::detail
