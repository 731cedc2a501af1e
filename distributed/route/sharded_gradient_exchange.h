#pragma once

#include <memory>
#include <vector>

#include <lockstep/distributed/route/gradients_in_flight.h>
#include <lockstep/distributed/route/shard_exchange.h>
#include <lockstep/torch_internals/arrivals.h>

namespace lockstep::detail {

/// For sharded gradients. A bucket has memory only from its first gradient to its last, in each micro-batch. It is then
/// added to the sums that the ranks keep of their shards.
class ShardedGradientExchange final : public ShardExchange {
 public:
  /// A collective.
  ShardedGradientExchange(World world, const Buckets& memory, GradientStore& gradients, const ShardMath& math,
                          const DataParallelOptions& options);
  ShardedGradientExchange(const ShardedGradientExchange&) = delete;
  ShardedGradientExchange& operator=(const ShardedGradientExchange&) = delete;
  ~ShardedGradientExchange() override;

  MicroBatchPlan begin_micro_batch(const Weighting& weighting, Reach reach, bool is_whole_step) override;
  void reduce(size_t bucket, Reach reach, bool in_background) override;
  StepTotals finish_reductions(const StepTotals& own, Reach reach, std::vector<double>& counts) override;
  void abandon() noexcept override;
  void all_gather_gradients(const char* reader) override;

 private:
  class Server;

  GradientStore& gradients_;
  std::shared_ptr<Server> server_;
  int64_t server_number_;
  GradientsInFlight<Arrival> in_flight_;

  /// Counts steps, dropped ones too. A rank may serve a step that it has not yet begun, so each request names its own.
  int64_t step_ = 1;
  bool is_in_step_ = false;
};

}  // namespace lockstep::detail
