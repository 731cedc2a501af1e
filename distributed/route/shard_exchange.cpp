#include <lockstep/distributed/route/shard_exchange.h>

#include <algorithm>
#include <set>
#include <utility>

#include <lockstep/distributed/collectives/agreement.h>
#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/sharding/parameter_shards.h>

namespace lockstep::detail {
namespace {

constexpr const char* kUpdatedParameters = "the updated parameters";

bool has_owners(const std::vector<RuleShard>& shards) {
  return std::ranges::any_of(shards, [](const RuleShard& shard) { return shard.owner.has_value(); });
}

}  // namespace

ShardExchange::ShardExchange(World world, const Buckets& memory, const ShardMath& math,
                             const DataParallelOptions& options)
    : world_(std::move(world)),
      memory_(memory),
      math_(math),
      compression_(options.compression),
      overlaps_parameters_(options.overlap_parameters && world_.size() > 1 && !memory.parameter_shards) {}

ShardExchange::~ShardExchange() {
  traffic_.abandon();
}

ShardExchange::MicroBatchPlan ShardExchange::begin_micro_batch(const Weighting& weighting, Reach /*reach*/,
                                                               bool /*is_whole_step*/) {
  return {weighting, Departure::InOrder};
}

void ShardExchange::reduce(size_t bucket, Reach reach, bool in_background) {
  const Operation operation = reach == Reach::EveryRank ? Operation::AllReduce : Operation::ReduceScatter;
  const BucketTraffic::Shipment shipment{memory_.buckets[bucket], memory_.owners, bucket, operation, compression_};
  if (bucket + 1 == memory_.buckets.size() && world_.size() > 1) {
    last_shipment_.emplace(shipment);
  } else {
    in_background ? traffic_.send_in_background(world_, shipment) : BucketTraffic::send_now(world_, shipment);
  }
}

StepTotals ShardExchange::finish_reductions(const StepTotals& own, Reach /*reach*/, std::vector<double>& counts) {
  if (last_shipment_) BucketTraffic::announce(world_, *last_shipment_);
  StepTotals totals = math_.sum_totals(own, counts);
  if (last_shipment_) BucketTraffic::send_now(world_, *last_shipment_);
  last_shipment_.reset();
  traffic_.join();
  return totals;
}

void ShardExchange::abandon() noexcept {
  last_shipment_.reset();
  traffic_.abandon();
}

void ShardExchange::exchange_tensors(Operation operation, const char* label,
                                     const std::function<void(TensorCollectives&)>& body) const {
  const auto work = [&](Group& group, const Call& call) {
    group.checked_call(call, {}, [&](Collectives& /*all*/) { body(memory_.owners.collectives(group, call)); });
  };
  Dispatch::run(world_, Plan{Call{.operation = operation, .label = Label(label)}, work, world_.device()});
}

void ShardExchange::all_gather_gradients(const char* reader) {
  complete_shards(reader);
  exchange_tensors(Operation::AllGather, reader, [&](TensorCollectives& ranks) {
    for (const Bucket& bucket : memory_.buckets) ranks.all_gather(bucket.gradients, bucket.shards);
  });
}

void ShardExchange::agree_on(const ShardUpdate& update, const std::function<void(Collectives&)>& then,
                             const std::optional<Call>& next) const {
  Consensus all{update.fingerprint};
  const auto work = [&](Group& group, const Call& call) {
    if (next) group.announce(*next);
    group.checked_call(call, merging(all),
                       [&](Collectives& ranks) { all.differs ? group.withdraw_announcement() : then(ranks); });
  };
  const World ranks = world_.labelled("the optimizer's step");
  Dispatch::run(ranks, Plan{Call{.operation = Operation::Update}, work});
  if (!all.differs) return;
  const std::vector<uint64_t> fingerprints = ranks.all_gather(update.fingerprint);
  std::vector<int> dissenters = all_ranks(ranks.size());
  std::erase_if(dissenters, [&](int rank) { return fingerprints[rank] == fingerprints.front(); });
  fail("the optimizer's options, groups or cleared gradients on ", name_ranks(dissenters),
       " differ from those on rank 0. Change them, the learning rate included, on every rank");
}

/// The arithmetic runs between collectives, so an error in a rule is its rank's own, and no failure of the transport.
void ShardExchange::update(const ShardUpdate& update, StepScale& scale) {
  const std::vector<size_t> buckets = buckets_to_gather(update);
  // A program's own rule can throw on one rank, which would then never come.
  std::optional<Call> next;
  if (update.by_rule.empty() && !buckets.empty() && !memory_.parameter_shards) {
    next = overlaps_parameters_ ? ParameterTraffic::call_for(buckets.front())
                                : Call{.operation = Operation::AllGather, .label = Label(kUpdatedParameters)};
    next->on_gpu = !world_.device().is_cpu();
  }
  agree_on(update, [](Collectives& /*ranks*/) {}, next);
  complete_shards("the optimizer's step");
  if (memory_.parameter_shards) return memory_.parameter_shards->edit([&] { apply(update, scale); });
  apply(update, scale);
  all_gather_parameters(update, buckets);
}

void ShardExchange::apply(const ShardUpdate& update, StepScale& scale) {
  std::vector<at::Tensor> gradients = gather_on_owners(update.by_rule, &Slot::own_gradient);
  std::vector<at::Tensor> parameters;
  if (memory_.parameter_shards) parameters = gather_on_owners(update.by_rule, &Slot::own_parameter);
  {
    const Span span(SpanKind::Compute, "update");
    const DeviceScalar factor = update.by_rule.empty() ? 1 : scale.factor();
    for (size_t i = 0; i < update.by_rule.size(); ++i) {
      const RuleShard& shard = update.by_rule[i];
      const Slot& slot = memory_.slots[shard.slot];
      const at::Tensor gradient = shard.owner ? std::exchange(gradients[i], {}) : slot.own_gradient;
      if (gradient.numel() == 0) continue;
      at::Tensor parameter = slot.own_parameter;
      if (shard.owner)
        parameter = parameters.empty() ? slot.part_of(memory_.buckets[slot.bucket].parameters) : parameters[i];
      shard.apply(parameter, factor.times(gradient));
    }
    math_.update(update.fused, scale);
  }
  if (memory_.parameter_shards) return_from_owners(update.by_rule, parameters);
}

/// For each shard with an owner, all the ranks' `own` elements on that rank, and an empty tensor on the others.
std::vector<at::Tensor> ShardExchange::gather_on_owners(const std::vector<RuleShard>& shards,
                                                        at::Tensor Slot::* own) const {
  std::vector<at::Tensor> gathered(shards.size());
  if (!has_owners(shards)) return gathered;
  for (size_t i = 0; i < shards.size(); ++i) {
    const Slot& slot = memory_.slots[shards[i].slot];
    if (shards[i].owner)
      gathered[i] = (slot.*own).new_empty({shards[i].owner == memory_.owners.rank() ? slot.length : 0});
  }
  exchange_tensors(Operation::Gather, "the update of whole parameters", [&](TensorCollectives& ranks) {
    for (size_t i = 0; i < shards.size(); ++i) {
      const Slot& slot = memory_.slots[shards[i].slot];
      if (shards[i].owner && slot.length > 0) ranks.gather(slot.*own, gathered[i], slot.shards, *shards[i].owner);
    }
  });
  return gathered;
}

void ShardExchange::return_from_owners(const std::vector<RuleShard>& shards,
                                       const std::vector<at::Tensor>& parameters) const {
  if (!has_owners(shards)) return;
  const int rank = memory_.owners.rank();
  exchange_tensors(Operation::Scatter, kUpdatedParameters, [&](TensorCollectives& ranks) {
    for (size_t i = 0; i < shards.size(); ++i) {
      const Slot& slot = memory_.slots[shards[i].slot];
      if (!shards[i].owner || slot.length == 0) continue;
      const at::Tensor whole = shards[i].owner == rank ? parameters[i] : parameters[i].new_empty({slot.length});
      ranks.broadcast(whole, *shards[i].owner);
      slot.own_parameter.copy_(part_of(whole, slot.shards, rank));
    }
  });
}

/// From the model's start to its end, as forward tends to need them.
std::vector<size_t> ShardExchange::buckets_to_gather(const ShardUpdate& update) const {
  std::set<size_t> buckets;
  for (const FusedShard& shard : update.fused) buckets.insert(memory_.slots[shard.slot].bucket);
  for (const RuleShard& shard : update.by_rule) {
    if (!shard.owner) buckets.insert(memory_.slots[shard.slot].bucket);
  }
  return {buckets.rbegin(), buckets.rend()};
}

void ShardExchange::all_gather_parameters(const ShardUpdate& update, const std::vector<size_t>& buckets) {
  if (!overlaps_parameters_ || has_owners(update.by_rule)) {
    exchange_tensors(Operation::AllGather, kUpdatedParameters, [&](TensorCollectives& ranks) {
      // Owners go first, or their buckets' all-gathers would bring the old values back.
      for (const RuleShard& shard : update.by_rule) {
        const Slot& slot = memory_.slots[shard.slot];
        if (shard.owner && slot.length > 0)
          ranks.broadcast(slot.part_of(memory_.buckets[slot.bucket].parameters), *shard.owner);
      }
      if (overlaps_parameters_) return;
      for (const size_t index : buckets)
        ranks.all_gather(memory_.buckets[index].parameters, memory_.buckets[index].shards);
    });
  }
  if (overlaps_parameters_ && !buckets.empty()) parameters_.send(world_, buckets);
}

}  // namespace lockstep::detail
