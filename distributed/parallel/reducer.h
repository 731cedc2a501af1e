#pragma once

#include <future>
#include <limits>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include <lockstep/distributed/parallel/buckets.h>

namespace lockstep::detail {

/// Carries one model's gradients from autograd to the optimizer, reducing them no further than their reader needs.
class Reducer {
 public:
  /// What the gradient buckets hold.
  enum class Stage : uint8_t {
    Empty,
    Accumulating,  ///< This rank's weighted sums so far.
    Local,         ///< This rank's sums for the whole step, where the other ranks can read them.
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
  [[nodiscard]] double mean_loss() const { return mean_loss_; }

  /// What the sums in the buckets still have to be multiplied by.
  [[nodiscard]] double scale() const { return scale_; }

  /// Throws if the model has changed under us, or if the last step's gradients would be lost unused.
  void check_ready_for_micro_batch() const;

  /// Adds the parameters that autograd is to fill to `trained`. With `overlap`, this is the step's last micro-batch,
  /// and buckets may leave as they fill.
  void begin_micro_batch(bool overlap, std::vector<at::Tensor>& trained);
  void end_micro_batch(double mean_loss, double weight);

  /// A collective. Returns false if the step had weight, and yet no rank has a gradient.
  bool close_step();

  void discard();

  /// Collectives, for after `close_step`.
  void make_whole();
  double clip(double max_norm);

  // For the sharded optimizers.

  /// The slot of `parameter`, or nothing if it was frozen when wrapped. Throws if it is not the model's.
  [[nodiscard]] std::optional<size_t> slot_of(const at::Tensor& parameter) const;
  void set_claimed(size_t slot, bool claimed) { states_[slot].claimed = claimed; }
  [[nodiscard]] bool is_claimed(size_t slot) const { return states_[slot].claimed; }

  /// Throws during accumulation, and takes in any edits of `.grad()`.
  void prepare_to_read(const char* reader);
  [[nodiscard]] bool has_gradient(size_t slot) const { return states_[slot].has_gradient; }
  void note_applied() { awaits_use_ = false; }
  void discard(size_t slot);

 private:
  class Hook;

  struct SlotState {
    bool has_gradient = false;  ///< While accumulating, on this rank; afterwards, on any.
    bool is_zero = true;        ///< Spares an unused parameter's memory from being cleared at each step.
    bool is_filled = false;     ///< In this backward pass.
    bool claimed = false;
    int64_t gradient_version =
        0;  ///< At the end of the latest micro-batch. It shows a `zero_grad` that keeps `.grad()`.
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
  void on_gradient(size_t slot);
  void launch_next_bucket();
  [[nodiscard]] double agree_on_step();
  void make_sharded();
  void publish();

  World world_;
  std::shared_ptr<const ModuleAccess> module_;
  DataParallelOptions options_;
  Buckets memory_;
  std::vector<SlotState> states_;
  std::vector<Binding> bindings_;
  std::unordered_map<const c10::TensorImpl*, size_t> binding_of_;

  Stage stage_ = Stage::Empty;
  Stage destination_ = Stage::Whole;  ///< Where `close_step` takes the gradients.
  bool in_backward_ = false;
  bool overlapping_ = false;
  bool had_gradients_ = false;  ///< At the end of the latest micro-batch.
  bool awaits_use_ = false;
  std::vector<int> unfilled_slots_;  ///< For each bucket, in this backward pass.
  size_t launched_buckets_ = 0;
  std::vector<std::future<void>> in_flight_;

  double weight_ = 0;
  double weighted_loss_ = 0;
  double mean_loss_ = std::numeric_limits<double>::quiet_NaN();
  double scale_ = 1;
};

}  // namespace lockstep::detail
