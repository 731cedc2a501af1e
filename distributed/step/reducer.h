#pragma once

#include <memory>
#include <vector>

#include <lockstep/distributed/parallel/replica_check.h>
#include <lockstep/distributed/route/route.h>
#include <lockstep/distributed/step/gradient_collector.h>
#include <lockstep/distributed/step/parameter_bindings.h>
#include <lockstep/distributed/step/step_scale.h>

namespace lockstep::detail {

/// Takes one model's step through its stages, from autograd to the optimizer. The work is done by its parts, and the
/// gradients are reduced no further than their reader needs. docs/architecture.md draws the stages.
class Reducer final : private GradientCollector::Listener {
 public:
  /// What the gradient buckets hold.
  enum class Stage : uint8_t {
    Empty,
    Accumulating,  ///< This rank's weighted sums so far.
    Sharded,       ///< The sums over all ranks, each rank's in its own shard.
    Whole,         ///< The finished gradient, which `.grad()` shows.
  };

  /// A collective.
  Reducer(World world, const std::shared_ptr<const ModuleAccess>& module, const DataParallelOptions& options);

  [[nodiscard]] const World& world() const { return world_; }
  [[nodiscard]] const DataParallelOptions& options() const { return options_; }
  [[nodiscard]] Stage stage() const { return stage_; }
  [[nodiscard]] const Buckets& memory() const { return route_.memory; }
  [[nodiscard]] const GradientStore& gradients() const { return route_.gradients; }
  [[nodiscard]] const ShardMath& math() const { return *route_.math; }
  [[nodiscard]] const ParameterBindings& bindings() const { return bindings_; }
  [[nodiscard]] const StepScale& scale() const { return scale_; }
  ReplicaCheck& replicas() { return replicas_; }

  std::weak_ptr<LossScale> loss_scale;
  int64_t closed_steps = 0;

  struct MicroBatch {
    Weighting weighting;
    bool is_last = false;   ///< Of its step.
    bool overlaps = false;  ///< Whether buckets may leave as they fill.
  };

  /// Throws if the model has changed under us, or if the last step's gradients would be lost unused.
  void check_ready_for_micro_batch(bool has_stray_leaf);

  /// Whether the micro-batch is a piece of exact mode, whose buckets leave at its end at the latest.
  [[nodiscard]] bool is_in_piece() const;

  /// Throws for a micro-batch whose place in the step's sums would depend on the rank count.
  void check_fits_exact_mode(bool has_weight, bool is_last);

  /// Throws if the step's gradients have left, so that one optimizer cannot clear its own.
  void check_optimizer_may_clear() const;

  /// For a trainable tensor of no wrapped model. Rank 0 warns once, and no optimizer can then pass over it.
  void leave_out(const at::Tensor& leaf);

  /// Adds the parameters that autograd is to fill to `trained`.
  void begin_micro_batch(const MicroBatch& micro_batch, std::vector<at::Tensor>& trained);
  void expect(const LossGraph& graph) { collector_.expect(graph); }
  void end_micro_batch(const StepTotals& totals);

  /// A collective, for gradients that are `loss_factor` times too large. Returns false if the step had weight, and yet
  /// no rank has a gradient. `finish_step` must follow, which skips the step unless it `is_finite`.
  bool reduce_step(const DeviceScalar& loss_factor);
  void finish_step(const DeviceScalar& is_finite);

  void discard();
  void await_parameters() { route_.exchange->await_parameters(); }

  /// Collectives, for after `reduce_step`. The squares are those of the sums in the buckets.
  void make_whole(const char* reader);
  DeviceScalar sum_of_squares();
  DeviceScalar clip(double max_norm);

  // For the optimizers.

  /// If sharded optimizers claim every trainable slot, a step's gradients are reduced only to shards.
  void set_claimed(size_t slot, bool claimed) { claims_[slot].is_claimed = claimed; }
  [[nodiscard]] bool is_claimed(size_t slot) const { return claims_[slot].is_claimed; }

  /// Throws during accumulation, and takes in any edits of `.grad()`.
  void prepare_to_read(const char* reader);

  /// Discards the gradients if the step is to be skipped. The host may have to wait to learn that.
  void discard_if_skipped();

  /// A collective.
  void update_shards(const ShardUpdate& update);

  void note_applied() { awaits_use_ = false; }
  void note_applied_in_shards(size_t slot) { claims_[slot].is_applied = true; }
  void discard(size_t slot);

  /// After discarding slots, outside backward.
  void release_memory() { route_.gradients.release_if_empty(); }

 private:
  struct Claim {
    bool is_claimed = false;
    bool is_applied = false;  ///< By a sharded optimizer, in this step.
  };

  void on_bucket_complete(size_t bucket) override;
  void on_missing_gradient(size_t slot) override;
  void forget_cleared_gradients();
  [[nodiscard]] Reach reach_needed() const;
  [[nodiscard]] DeviceScalar unit_of_sums(const DeviceScalar& first_weight) const;
  void expose_gradients();

  World world_;
  DataParallelOptions options_;
  Route route_;
  ParameterBindings bindings_;
  GradientCollector collector_;
  ReplicaCheck replicas_;
  StepScale scale_;
  std::vector<Claim> claims_;

  Stage stage_ = Stage::Empty;
  Reach reach_ = Reach::EveryRank;
  StepTotals totals_;
  uint64_t latest_piece_ = 0;
  bool had_gradients_ = false;  ///< At the end of the latest micro-batch.
  bool awaits_use_ = false;
  bool has_warned_of_stray_leaf_ = false;
};

}  // namespace lockstep::detail
