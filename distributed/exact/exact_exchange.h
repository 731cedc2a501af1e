#pragma once

#include <future>
#include <vector>

#include <lockstep/core/exact_sum.h>
#include <lockstep/distributed/route/gradients_in_flight.h>
#include <lockstep/distributed/route/shard_exchange.h>

namespace lockstep::detail {

/// For exact mode. In each round, every rank's gradient goes to the ranks that keep its sums, who add them in rank
/// order. So each element is ((0 + piece 0) + piece 1) + ..., whoever computed those. A sum that starts at 0 is never
/// -0, so a filler's zeroes change no bit.
class ExactExchange final : public ShardExchange {
 public:
  ExactExchange(World world, const Buckets& memory, GradientStore& gradients, const ShardMath& math,
                const DataParallelOptions& options);
  ExactExchange(const ExactExchange&) = delete;
  ExactExchange& operator=(const ExactExchange&) = delete;
  ~ExactExchange() override;

  MicroBatchPlan begin_micro_batch(const Weighting& weighting, Reach reach, bool is_whole_step) override;
  void reduce(size_t bucket, Reach reach, bool in_background) override;
  void end_piece(const StepTotals& totals) override;
  StepTotals finish_reductions(const StepTotals& own, Reach reach, std::vector<double>& counts) override;
  void abandon() noexcept override;
  void all_gather_gradients(const char* reader) override;

 private:
  /// One bucket's, divided among all ranks, also where shards are repeated on each node.
  struct Sum {
    Partition parts;
    at::Tensor own;  ///< At least float32.
  };

  void hand_sums_to_owners();

  GradientStore& gradients_;
  Precision compression_;
  std::vector<Sum> sums_;
  GradientsInFlight<std::future<StreamEvent>> in_flight_;

  // Of the present step.
  bool is_in_step_ = false;
  int64_t round_ = 0;
  ExactSum weight_;
  ExactSum weighted_loss_;
};

}  // namespace lockstep::detail
