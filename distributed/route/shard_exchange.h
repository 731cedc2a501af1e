#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <lockstep/distributed/route/bucket_traffic.h>
#include <lockstep/distributed/route/gradient_writer.h>
#include <lockstep/distributed/route/parameter_traffic.h>
#include <lockstep/distributed/route/shard_math.h>

namespace lockstep::detail {

class Collectives;

/// Who needs the sum of a gradient's element: the rank whose shard it is in, or all of them.
enum class Reach : uint8_t { Shards, EveryRank };

/// Moves gradients and parameters between the ranks, with the World's collectives. Those serve CPU tensors over any
/// back end, and GPU tensors over NCCL. A subclass can do better where it knows more, as SharedMemoryExchange does.
///
/// All but `begin_micro_batch`, `abandon` and `await_parameters` are collectives.
class ShardExchange {
 public:
  ShardExchange(World world, const Buckets& memory, const ShardMath& math, const DataParallelOptions& options);
  ShardExchange(const ShardExchange&) = delete;
  ShardExchange& operator=(const ShardExchange&) = delete;
  virtual ~ShardExchange();

  struct MicroBatchPlan {
    Weighting on_arrival;  ///< The part of the weighting that the exchange does not apply itself.
    Departure departure;   ///< The earliest that it has a use for.
  };

  virtual MicroBatchPlan begin_micro_batch(const Weighting& weighting, Reach reach, bool is_whole_step);

  /// Starts to sum a bucket's gradients over the ranks. All call it for each bucket, as their plan's `departure` says.
  virtual void reduce(size_t bucket, Reach reach, bool in_background);

  /// In exact mode, after a piece, for each of whose buckets `reduce` has been called.
  virtual void end_piece(const StepTotals& /*totals*/) {}

  /// Makes what follows wait for those sums. Returns the totals of all ranks, and adds up `counts` in place.
  virtual StepTotals finish_reductions(const StepTotals& own, Reach reach, std::vector<double>& counts);

  /// Drops the step.
  virtual void abandon() noexcept;

  /// Does any summing that was put off, so that this rank's shards can be read. `reader` names the call in errors.
  virtual void complete_shards(const char* /*reader*/) {}

  /// Gives every rank the others' shards of the gradients.
  virtual void all_gather_gradients(const char* reader);

  /// Updates each element on one rank, and gives the result to all.
  virtual void update(const ShardUpdate& update, StepScale& scale);

  /// Makes what follows wait for the parameters that `update` has left travelling.
  void await_parameters() { parameters_.join(); }

 protected:
  [[nodiscard]] const World& world() const { return world_; }
  [[nodiscard]] const Buckets& memory() const { return memory_; }

  /// Waits for all ranks, and runs `then` if they have the same fingerprint. Otherwise it throws on all of them.
  /// It is also the gate of the `next` call.
  void agree_on(const ShardUpdate& update, const std::function<void(Collectives&)>& then,
                const std::optional<Call>& next = {}) const;

 private:
  void exchange_tensors(Operation operation, const char* label,
                        const std::function<void(TensorCollectives&)>& body) const;
  void apply(const ShardUpdate& update, StepScale& scale);
  [[nodiscard]] std::vector<at::Tensor> gather_on_owners(const std::vector<RuleShard>& shards,
                                                         at::Tensor Slot::* own) const;
  void return_from_owners(const std::vector<RuleShard>& shards, const std::vector<at::Tensor>& parameters) const;
  [[nodiscard]] std::vector<size_t> buckets_to_gather(const ShardUpdate& update) const;
  void all_gather_parameters(const ShardUpdate& update, const std::vector<size_t>& buckets);

  World world_;
  const Buckets& memory_;
  const ShardMath& math_;
  Precision compression_;
  bool overlaps_parameters_;
  BucketTraffic traffic_;
  std::optional<BucketTraffic::Shipment> last_shipment_;  ///< It waits for the totals, which are its gate too.
  ParameterTraffic parameters_{memory_};
};

}  // namespace lockstep::detail
