#include <lockstep/distributed/route/shared_memory_exchange.h>

#include <lockstep/distributed/collectives/dispatch.h>
#include <lockstep/distributed/route/host_loops.h>
#include <lockstep/distributed/route/host_math.h>

namespace lockstep::detail {

/// A step of one micro-batch need not pass over its gradients for their weight: the sum over the ranks applies it.
ShardExchange::MicroBatchPlan SharedMemoryExchange::begin_micro_batch(const Weighting& weighting, Reach reach,
                                                                      bool is_whole_step) {
  const bool takes_weight = is_whole_step && reach == Reach::Shards;
  own_factor_ = takes_weight ? weighting.factor.value() : 1;
  return {takes_weight ? Weighting() : weighting,
          reach == Reach::EveryRank ? Departure::InOrder : Departure::AfterStep};
}

void SharedMemoryExchange::reduce(size_t bucket, Reach reach, bool in_background) {
  if (reach == Reach::EveryRank) ShardExchange::reduce(bucket, reach, in_background);
}

/// The factors travel with the counts. A sum has them all, since each rank fills in only its own.
StepTotals SharedMemoryExchange::finish_reductions(const StepTotals& own, Reach reach, std::vector<double>& counts) {
  if (reach == Reach::EveryRank) return ShardExchange::finish_reductions(own, reach, counts);
  const ptrdiff_t first = std::ssize(counts);
  counts.resize(first + world().size());
  counts[first + world().rank()] = own_factor_;
  StepTotals totals = ShardExchange::finish_reductions(own, reach, counts);
  factors_.assign(counts.begin() + first, counts.end());
  counts.resize(first);
  return totals;
}

void SharedMemoryExchange::abandon() noexcept {
  ShardExchange::abandon();
  factors_.clear();
}

void SharedMemoryExchange::complete_shards(const char* reader) {
  if (factors_.empty()) return;
  const auto sum_own_shards = [&](Collectives& ranks) {
    for (const Bucket& bucket : memory().buckets) {
      const Buffer own = bucket.shards.part_of(buffer_of(bucket.gradients), ranks.rank());
      const ptrdiff_t offset = own.data - buffer_of(bucket.gradients).data;
      std::vector<const std::byte*> terms;
      terms.reserve(bucket.gradients_by_rank.size());
      for (const std::byte* start : bucket.gradients_by_rank) terms.push_back(start + offset);
      if (ranks.size() > 1) sum_into(own, {terms, factors_});
    }
    ranks.barrier();  // No rank may go on to change its gradients while another still reads them.
  };
  Dispatch::checked_call(world(), {.operation = Operation::ReduceScatter, .label = Label(reader)}, sum_own_shards);
  factors_.clear();
}

void SharedMemoryExchange::update(const ShardUpdate& update, StepScale& scale) {
  if (!update.by_rule.empty()) return ShardExchange::update(update, scale);
  // Once all ranks have agreed, all are here: their gradients are complete, and nothing reads their parameters.
  agree_on(update, [&](Collectives& ranks) {
    {
      const Span span(SpanKind::Compute, "update");
      const double factor = scale.factor().value();
      for (const FusedShard& shard : update.fused) {
        update_on_host(memory(), ranks.rank(), shard, factor, {.factors = factors_, .writes_replicas = true});
      }
    }
    ranks.barrier();
  });
}

}  // namespace lockstep::detail
