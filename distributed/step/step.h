#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <lockstep/distributed/data_parallel.h>
#include <lockstep/distributed/step/parameter_bindings.h>
#include <lockstep/distributed/step/updater.h>

namespace lockstep::detail {

/// How a model's parameters and gradients are held, summed and updated. `make_step` chooses, and no other code asks.
/// Each may use those before it.
struct StepParts {
  std::unique_ptr<Buckets> memory;
  std::unique_ptr<ParameterStore> parameters;
  std::unique_ptr<GradientStore> gradients;
  std::unique_ptr<GradientWriter> writer;
  std::unique_ptr<ShardMath> math;
  std::unique_ptr<GradientSum> sum;

  /// For gradients that every rank needs whole, as `torch::optim` does. Without it, they are gathered after the `sum`.
  std::unique_ptr<GradientSum> whole_sum;

  std::unique_ptr<Updater> updater;
};

/// What else `make_step` makes of the options.
struct StepTerms {
  /// Given this rank's weight in a step's first micro-batch, the weight that counts as 1 in its sums. A collective.
  std::function<DeviceScalar(const DeviceScalar& first_weight)> unit_of_sums;

  bool is_alone = false;  ///< Whether there is no other rank.
  bool overlaps = false;  ///< Whether buckets may leave while backward runs.

  /// Whether a rule made of ATen's operators gets whole parameters, since those may round a tensor's last elements in
  /// another way, and a cut between shards could show.
  bool keeps_rules_uncut = false;

  // Why that cannot be done, or empty.
  std::string refusal_of_torch_optim;
  std::string refusal_to_clear_early;  ///< By an optimizer, between micro-batches.
};

/// Takes one model through each step, from autograd to the optimizer. The gradients are reduced no further than their
/// reader needs. step.cpp has the order of backward, and step_results.cpp what can follow it.
class Step final : private GradientCollector::Listener {
 public:
  Step(const std::shared_ptr<const ModuleAccess>& module, const DataParallelOptions& options, StepParts parts,
       StepTerms terms);

  [[nodiscard]] const World& world() const { return memory().world; }
  [[nodiscard]] const DataParallelOptions& options() const { return options_; }
  [[nodiscard]] const StepTerms& terms() const { return terms_; }
  [[nodiscard]] const Buckets& memory() const { return *parts_.memory; }
  [[nodiscard]] const GradientStore& gradients() const { return *parts_.gradients; }
  [[nodiscard]] const ShardMath& math() const { return *parts_.math; }
  [[nodiscard]] const ParameterBindings& bindings() const { return bindings_; }
  [[nodiscard]] const std::vector<NamedTensor>& frozen() const { return replicas_.frozen(); }
  [[nodiscard]] const StepScale& scale() const { return scale_; }
  [[nodiscard]] bool is_accumulating() const { return stage_ == Stage::Accumulating; }

  std::weak_ptr<LossScale> loss_scale;
  int64_t closed_steps = 0;

  struct MicroBatch {
    const at::Tensor& mean_loss;
    DeviceScalar weight;
    bool is_last;
    bool retains_graph;
  };

  /// Runs one backward pass for the `steps` of all models that share its loss. The last one ends with the sums.
  static void add(const std::vector<Step*>& steps, const MicroBatch& micro_batch);

  /// Drops the step so far, and its gradients.
  void discard();
  void await_parameters() const { parts_.parameters->await(); }

  // Collectives, for after the last micro-batch.
  void make_whole(const char* reader);
  DeviceScalar clip(double max_norm);

  // For the optimizers.

  /// If sharded optimizers claim every trainable slot, a step's gradients are reduced only to shards.
  void claim(std::span<const size_t> slots);
  void unclaim(std::span<const size_t> slots);

  /// Discards their gradients. Throws in the middle of a step whose gradients have left.
  void clear(std::span<const size_t> slots);

  /// Throws during accumulation, and takes in any edits of `.grad()`.
  void prepare_to_read(const char* reader);

  /// Discards the gradients if the step is to be skipped. The host may have to wait to learn that.
  void discard_if_skipped();

  /// For a sharded optimizer that has claimed `slots`. A collective.
  void update(std::span<const size_t> slots, ShardUpdate update);

  /// For one of `torch::optim`: it takes the gradients, and then each rank makes the same `update`. Collectives.
  void take_whole_gradients();
  void update_replica(const std::function<void()>& update) { replicas_.excuse(update); }

 private:
  /// What the gradient buckets hold. docs/architecture.md draws the stages.
  enum class Stage : uint8_t {
    Empty,
    Accumulating,  ///< This rank's weighted sums so far.
    Sharded,       ///< The sums over all ranks, each rank's in its own shard.
    Whole,         ///< The finished gradient, which `.grad()` shows.
  };

  struct Claim {
    bool is_claimed = false;
    bool is_applied = false;  ///< By a sharded optimizer, in this step.
  };

  struct Pass;

  // In their order.
  void check_ready(const MicroBatch& micro_batch, bool has_stray_leaf);
  void begin_micro_batch(const MicroBatch& micro_batch, Pass& pass);
  static void run_backward(const std::vector<Step*>& steps, const MicroBatch& micro_batch, const Pass& pass);
  void on_bucket_complete(size_t bucket) override;
  void end_micro_batch(const MicroBatch& micro_batch, const DeviceScalar& has_weight);
  void sum_over_ranks();
  static DeviceScalar check_sums(const std::vector<Step*>& steps);
  void finish(const DeviceScalar& is_finite);

  void leave_out(const at::Tensor& leaf);
  void on_missing_gradient(size_t slot) override;
  void discard(size_t slot);
  void expose_gradients();
  DeviceScalar sum_of_squares();
  [[nodiscard]] bool has_unclaimed_parameter() const;
  [[nodiscard]] DeviceScalar loss_factor() const;

  DataParallelOptions options_;
  StepTerms terms_;
  StepParts parts_;
  ParameterBindings bindings_;
  GradientCollector collector_;
  ReplicaCheck replicas_;
  StepScale scale_;
  std::vector<Claim> claims_;

  Stage stage_ = Stage::Empty;
  bool needs_whole_ = true;
  GradientSum* sum_ = parts_.sum.get();  ///< The one in use.
  StepTotals totals_;
  bool sum_takes_all_ = false;  ///< In the present micro-batch.
  bool had_gradients_ = false;  ///< At the end of the latest one.
  bool awaits_use_ = false;
  bool has_warned_of_stray_leaf_ = false;
};

}  // namespace lockstep::detail
