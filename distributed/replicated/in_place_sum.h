#pragma once

#include <optional>

#include <lockstep/distributed/arithmetic/shard_math.h>
#include <lockstep/distributed/step/gradient_sum.h>
#include <lockstep/distributed/step/gradients_in_flight.h>

namespace lockstep::detail {

/// Micro-batches add up in each rank's buckets. In the last one, each bucket is reduce-scattered where it lies, or
/// all-reduced if every rank needs it.
class InPlaceSum : public GradientSum {
 public:
  InPlaceSum(const Buckets& memory, const ShardMath& math, Precision compression)
      : memory_(memory), math_(math), compression_(compression) {}

  Handover begin_micro_batch(const MicroBatch& micro_batch) override;
  void reduce(size_t bucket, bool in_background) override;
  StepTotals finish(const StepTotals& own, std::vector<double>& counts) override;
  void abandon() noexcept override;

 protected:
  [[nodiscard]] const Buckets& memory() const { return memory_; }
  [[nodiscard]] Reach reach() const { return reach_; }

 private:
  const Buckets& memory_;
  const ShardMath& math_;
  Precision compression_;
  Reach reach_ = Reach::EveryRank;
  GradientsInFlight in_flight_;
  std::optional<size_t> last_bucket_;  ///< It waits for the totals, which are its gate too.
};

/// For a lone rank, whose gradients are their own sum.
class LoneSum final : public InPlaceSum {
 public:
  using InPlaceSum::InPlaceSum;

  Handover begin_micro_batch(const MicroBatch& micro_batch) override;
  void reduce(size_t /*bucket*/, bool /*in_background*/) override {}
};

}  // namespace lockstep::detail
