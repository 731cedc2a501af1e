#pragma once

#include <optional>

#include <lockstep/distributed/arithmetic/shard_math.h>
#include <lockstep/distributed/step/gradient_sum.h>
#include <lockstep/distributed/step/gradients_in_flight.h>

namespace lockstep::detail {

/// For a sum whose buckets leave only in a step's last micro-batch, and there by `departure`.
inline GradientSum::Handover handover_in_last(const GradientSum::MicroBatch& micro_batch, Departure departure) {
  return {micro_batch.weighting, micro_batch.is_last ? departure : Departure::AfterBackward, micro_batch.is_last};
}

/// Micro-batches add up in each rank's buckets. In the last one, each bucket is summed where it lies, by `operation`:
/// ReduceScatter or AllReduce.
class InPlaceSum final : public GradientSum {
 public:
  InPlaceSum(const Buckets& memory, const ShardMath& math, Precision compression, Operation operation)
      : memory_(memory), math_(math), compression_(compression), operation_(operation) {}

  Handover begin_micro_batch(const MicroBatch& micro_batch) override {
    return handover_in_last(micro_batch, Departure::InOrder);
  }
  void reduce(size_t bucket, bool in_background) override;
  StepTotals finish(const StepTotals& own, std::vector<double>& counts) override;
  void abandon() noexcept override;

 private:
  const Buckets& memory_;
  const ShardMath& math_;
  Precision compression_;
  Operation operation_;
  GradientsInFlight in_flight_;
  std::optional<size_t> last_bucket_;  ///< It waits for the totals, which are its gate too.
};

/// For a lone CPU rank, whose gradients are their own sum. Its buckets are complete by `departure`, so that it refuses
/// a late gradient where more ranks would.
class LoneSum final : public GradientSum {
 public:
  LoneSum(const ShardMath& math, Departure departure) : math_(math), departure_(departure) {}

  Handover begin_micro_batch(const MicroBatch& micro_batch) override {
    return handover_in_last(micro_batch, departure_);
  }
  void reduce(size_t /*bucket*/, bool /*in_background*/) override {}
  StepTotals finish(const StepTotals& own, std::vector<double>& counts) override {
    return math_.sum_totals(own, counts);
  }
  void abandon() noexcept override {}

 private:
  const ShardMath& math_;
  Departure departure_;
};

}  // namespace lockstep::detail
