#pragma once

#include <vector>

#include <lockstep/distributed/step/updater.h>

// For ranks that can address each other's buckets.

namespace lockstep::detail {

/// Gradients stay where they are until they are read.
class SharedMemorySum final : public GradientSum {
 public:
  SharedMemorySum(const Buckets& memory, const ShardMath& math) : memory_(memory), math_(math) {}

  Handover begin_micro_batch(const MicroBatch& micro_batch) override;
  void reduce(size_t /*bucket*/, bool /*in_background*/) override {}
  StepTotals finish(const StepTotals& own, std::vector<double>& counts) override;
  void complete_shards(const char* reader) override;
  void abandon() noexcept override { factors_.clear(); }

  /// While the gradients are not yet summed, what each rank's still have to be multiplied by. Otherwise empty.
  [[nodiscard]] const std::vector<double>& factors() const { return factors_; }

 private:
  const Buckets& memory_;
  const ShardMath& math_;
  double own_factor_ = 1;
  std::vector<double> factors_;
};

/// With fused rules, each rank sums its shard of all ranks' gradients, updates it, and writes the result to every
/// replica, in a single pass over the memory.
class SinglePassUpdater final : public Updater {
 public:
  SinglePassUpdater(const Buckets& memory, ParameterStore& parameters, SharedMemorySum& sum, const ShardMath& math)
      : Updater(memory, parameters, sum, math), factors_(sum.factors()) {}

  void update(const ShardUpdate& update, StepScale& scale) override;

 private:
  const std::vector<double>& factors_;
};

}  // namespace lockstep::detail
