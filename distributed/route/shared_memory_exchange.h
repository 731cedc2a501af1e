#pragma once

#include <vector>

#include <lockstep/distributed/route/shard_exchange.h>

namespace lockstep::detail {

/// For ranks that can address each other's buckets. Gradients that are needed only in shards stay where they are until
/// the optimizer's step. There, in a single pass, each rank sums its shard of them all, updates it, and writes the
/// result to every replica.
class SharedMemoryExchange final : public ShardExchange {
 public:
  using ShardExchange::ShardExchange;

  MicroBatchPlan begin_micro_batch(const Weighting& weighting, Reach reach, bool is_whole_step) override;
  void reduce(size_t bucket, Reach reach, bool in_background) override;
  StepTotals finish_reductions(const StepTotals& own, Reach reach, std::vector<double>& counts) override;
  void abandon() noexcept override;
  void complete_shards(const char* reader) override;
  void update(const ShardUpdate& update, StepScale& scale) override;

 private:
  double own_factor_ = 1;

  /// While the gradients are not yet summed, what each rank's still have to be multiplied by. Otherwise empty.
  std::vector<double> factors_;
};

}  // namespace lockstep::detail
