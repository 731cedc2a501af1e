#include <lockstep/distributed/replicated/single_pass.h>

#include <lockstep/distributed/arithmetic/host_loops.h>
#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep::detail {

/// A step of one micro-batch need not pass over its gradients for their weight: the sum over the ranks applies it.
GradientSum::Handover SharedMemorySum::begin_micro_batch(const MicroBatch& micro_batch) {
  const bool takes_weight = micro_batch.is_first && micro_batch.is_last;
  own_factor_ = takes_weight ? micro_batch.weighting.factor.value() : 1;
  return {takes_weight ? Weighting() : micro_batch.weighting, Departure::AfterBackward, micro_batch.is_last};
}

/// The factors travel with the counts. A sum has them all, since each rank fills in only its own.
StepTotals SharedMemorySum::finish(const StepTotals& own, std::vector<double>& counts) {
  const ptrdiff_t first = std::ssize(counts);
  counts.resize(first + memory_.world.size());
  counts[first + memory_.world.rank()] = own_factor_;
  StepTotals totals = math_.sum_totals(own, counts);
  factors_.assign(counts.begin() + first, counts.end());
  counts.resize(first);
  return totals;
}

void SharedMemorySum::complete_shards(const char* reader) {
  if (factors_.empty()) return;
  const auto sum_own_shards = [&](Collectives& ranks) {
    for (const Bucket& bucket : memory_.buckets) {
      const Buffer own = bucket.shards.part_of(buffer_of(bucket.gradients), ranks.rank());
      const ptrdiff_t offset = own.data - buffer_of(bucket.gradients).data;
      std::vector<const std::byte*> terms;
      terms.reserve(bucket.gradients_by_rank.size());
      for (const std::byte* start : bucket.gradients_by_rank) terms.push_back(start + offset);
      sum_into(own, {terms, factors_});
    }
    ranks.barrier();  // No rank may go on to change its gradients while another still reads them.
  };
  Dispatch::checked_call(memory_.world, {.operation = Operation::ReduceScatter, .label = Label(reader)},
                         sum_own_shards);
  factors_.clear();
}

void SinglePassUpdater::update(const ShardUpdate& update, StepScale& scale) {
  if (!update.by_rule.empty()) return Updater::update(update, scale);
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
