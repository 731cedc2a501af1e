#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include <lockstep/distributed/operators/gradient_loan.h>
#include <lockstep/distributed/parallel/bucket_traffic.h>
#include <lockstep/distributed/parallel/buckets.h>
#include <lockstep/distributed/parallel/intake.h>
#include <lockstep/distributed/parallel/replica_check.h>
#include <lockstep/distributed/parallel/stray_leaves.h>
#include <lockstep/distributed/parallel/tally.h>

namespace lockstep::detail {

/// The factor by which a GradScaler keeps float16 gradients in range.
class LossScale {
 public:
  virtual ~LossScale() = default;
  [[nodiscard]] virtual Figure factor() const = 0;

  /// Called after each step, with 1 if its gradients were finite on all ranks, and otherwise 0.
  virtual void update(const Figure& was_finite) = 0;
};

/// Carries one model's gradients from autograd to the optimizer, reducing them no further than their reader needs.
class Reducer {
 public:
  /// What the gradient buckets hold.
  enum class Stage : uint8_t {
    Empty,
    Accumulating,  ///< This rank's weighted sums so far.
    Local,         ///< This rank's sums for the whole step, where the other ranks can read them. See `factors`.
    Sharded,       ///< The sum over all ranks, in this rank's part of each bucket.
    Whole,         ///< The finished gradient, which `.grad()` shows.
  };

  /// A collective.
  Reducer(World world, std::shared_ptr<const ModuleAccess> module, const DataParallelOptions& options);
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  ~Reducer();

  [[nodiscard]] const World& world() const { return world_; }
  [[nodiscard]] const DataParallelOptions& options() const { return options_; }
  [[nodiscard]] const Buckets& memory() const { return memory_; }
  [[nodiscard]] Stage stage() const { return stage_; }
  [[nodiscard]] const Figure& mean_loss() const { return mean_loss_; }

  /// 1 if the latest step had weight on any rank, and otherwise 0.
  [[nodiscard]] const Figure& has_weight() const { return has_weight_; }

  /// What the sums in the buckets still have to be divided by, unless the step is skipped.
  [[nodiscard]] const Figure& divisor() const { return divisor_; }

  /// The same as a factor, which is 0 for a step without weight.
  [[nodiscard]] Figure scale() const { return divisor_.is(1) ? 1 : (Figure(1) / divisor_).where(has_weight_, 0); }

  /// At the Local stage, what each rank's gradients still have to be multiplied by.
  [[nodiscard]] const std::vector<double>& factors() const { return factors_; }

  /// 0 if the step is to be skipped, for lack of weight or for an overflow. Once that is known, no slot has a gradient.
  [[nodiscard]] const Figure& applies() const { return applies_; }

  /// A tensor of one element: pending if the step is computed on its device, and otherwise known.
  [[nodiscard]] Figure figure_of(const at::Tensor& number) const;

  ReplicaCheck& replicas() { return replicas_; }

  std::weak_ptr<LossScale> loss_scale;
  StrayLeafCheck stray_leaves;

  /// Throws if the model has changed under us, or if the last step's gradients would be lost unused.
  void check_ready_for_micro_batch() const;

  struct Pass {
    Weighting weighting;
    bool is_last = false;   ///< Of its step.
    bool overlaps = false;  ///< Whether buckets may leave as they fill.
  };

  /// Adds the parameters that autograd is to fill to `trained`.
  void begin_micro_batch(const Pass& pass, std::vector<at::Tensor>& trained);
  void end_micro_batch(const Tally& tally);

  /// A collective, for gradients that are `loss_factor` times too large. Returns false if the step had weight, and yet
  /// no rank has a gradient. `settle` must follow.
  bool close_step(const Figure& loss_factor);
  void settle(const Figure& is_finite);

  void discard();

  /// Collectives, for after `close_step`. The squares are those of the sums in the buckets.
  void make_whole(const char* reader);
  Figure sum_of_squares();
  Figure clip(double max_norm);

  // For the sharded optimizers.

  /// The slot of `parameter`, or nothing if it was frozen when wrapped. Throws if it is not the model's.
  [[nodiscard]] std::optional<size_t> slot_of(const at::Tensor& parameter) const;
  void set_claimed(size_t slot, bool claimed) { states_[slot].claimed = claimed; }
  [[nodiscard]] bool is_claimed(size_t slot) const { return states_[slot].claimed; }

  /// Makes `applies` known, for which the host may have to wait.
  void resolve();

  /// Throws during accumulation, and takes in any edits of `.grad()`.
  void prepare_to_read(const char* reader);
  [[nodiscard]] bool has_gradient(size_t slot) const { return states_[slot].has_gradient; }
  void note_divided() { divisor_ = 1; }
  void note_applied() { awaits_use_ = false; }
  void note_applied_in_shards(size_t slot) { states_[slot].is_applied = true; }
  void discard(size_t slot);

 private:
  class Hook;

  struct SlotState {
    bool has_gradient = false;  ///< While accumulating, on this rank; afterwards, on any.
    bool is_zero = true;        ///< Spares an unused parameter's memory from being cleared at each step.
    bool is_filled = false;     ///< In this backward pass.
    bool is_applied = false;    ///< By one of Lockstep's optimizers, in this step.
    bool claimed = false;
    Loan loan;           ///< Of its memory, in this backward pass.
    at::Tensor arrived;  ///< On the generic route, a gradient that waits for the rest of its bucket's.

    /// At the end of the latest micro-batch. It shows a `zero_grad` that keeps `.grad()`.
    int64_t gradient_version = 0;
  };

  /// Where each of the model's parameters lay when it was wrapped.
  struct Binding {
    at::Tensor parameter;
    const void* data;
    std::optional<size_t> slot;
  };

  void check_bindings() const;
  [[nodiscard]] bool is_untouched(size_t slot) const;
  [[nodiscard]] bool is_attached(size_t slot) const;
  void note_versions();
  void forget_cleared_gradients();
  [[nodiscard]] at::Tensor lend_for(size_t slot, const at::Tensor& left, const at::Tensor& right);
  void choose_weighting(const Weighting& weighting, bool is_whole_step);
  void leave_backward();
  void on_gradient(size_t slot);
  void on_missing_gradient(size_t slot);
  void take_gradient(size_t slot, const at::Tensor& gradient);
  void hold_gradient(size_t slot, const at::Tensor& gradient);
  void store_held_gradients(size_t bucket);
  void launch_next_bucket();
  [[nodiscard]] std::pair<Tally, bool> agree_on_step();
  void make_sharded(const char* reader);
  void attach_gradients();
  void publish();

  World world_;
  std::shared_ptr<const ModuleAccess> module_;
  DataParallelOptions options_;
  Buckets memory_;
  ReplicaCheck replicas_{memory_};
  std::vector<SlotState> states_;
  std::vector<Binding> bindings_;
  std::unordered_map<const c10::TensorImpl*, size_t> binding_of_;

  Stage stage_ = Stage::Empty;
  Stage destination_ = Stage::Whole;  ///< Where `close_step` takes the gradients.
  bool in_backward_ = false;
  bool overlapping_ = false;
  bool had_gradients_ = false;  ///< At the end of the latest micro-batch.
  bool awaits_use_ = false;
  bool has_told_of_reads_ = false;
  std::vector<int> unfilled_slots_;  ///< For each bucket, in this backward pass.
  size_t launched_buckets_ = 0;
  BucketTraffic traffic_;
  std::optional<c10::Stream> stream_;  ///< The one on which backward was called.
  Weighting weighting_;                ///< What is applied as this micro-batch's gradients arrive.
  bool weight_cancels_ = false;        ///< Whether the buckets hold a mean, and no weighted sum.
  std::vector<double> factors_;

  Tally tally_;
  Figure mean_loss_ = std::numeric_limits<double>::quiet_NaN();
  Figure has_weight_;
  Figure divisor_ = 1;
  Figure applies_ = 1;
};

}  // namespace lockstep::detail
