#pragma once

#include <vector>

#include <lockstep/distributed/step/buckets.h>
#include <lockstep/distributed/step/device_scalar.h>

namespace lockstep::detail {

/// Knows which slots of the gradient buckets hold a gradient, and shows them to the program as `.grad()`. Its kinds
/// differ in when a bucket has memory.
class GradientStore {
 public:
  explicit GradientStore(Buckets& memory) : memory_(memory), states_(memory.slots.size()) {}
  virtual ~GradientStore() = default;

  [[nodiscard]] const Buckets& memory() const { return memory_; }

  /// While a step accumulates, on this rank; afterwards, on any.
  [[nodiscard]] bool has_gradient(size_t slot) const { return states_[slot].has_gradient; }
  [[nodiscard]] size_t gradient_count() const;

  /// The same, but not for one that has left its bucket.
  [[nodiscard]] bool is_in_bucket(size_t slot) const { return has_gradient(slot) && !states_[slot].has_left; }

  void set_has_gradient(size_t slot, bool has_gradient);

  /// For a slot whose memory may have been written, though it holds no gradient yet.
  void note_written(size_t slot) { states_[slot].is_zero = false; }

  /// Call it before touching a bucket's gradients.
  void acquire(size_t bucket);

  /// May take the memory of `gradient` for the slot. It then lies in place already.
  virtual void adopt(size_t /*slot*/, const at::Tensor& /*gradient*/) {}

  /// Lets go of what memory it can, if no slot holds a gradient.
  void release_if_empty();

  /// Clears the bucket's slots that hold no gradient, so that it can be summed with other ranks'.
  void zero_unused(size_t bucket);

  /// Returns a bucket's gradients, which the next ones then replace. Undefined if the bucket has no memory.
  [[nodiscard]] at::Tensor hand_over(size_t bucket);

  /// Gives every rank the others' shards. `reader` names the call in errors. A collective.
  virtual void all_gather(const char* reader);

  void discard(size_t slot);
  void scale(const DeviceScalar& factor);

  /// These make `.grad()` the slot's gradient, or undefined.
  void attach() const;
  void detach() const;

  // A program can edit or clear `.grad()` without our knowing, as a `torch::optim` optimizer's `zero_grad` does.

  void note_versions();

  /// Whether any gradient has been written to since `note_versions`, or, if they `were_attached`, replaced.
  [[nodiscard]] bool is_edited(bool were_attached) const;

  /// Discards the attached gradients that have been reset or zeroed since `note_versions`.
  void discard_cleared();

  /// Takes whatever each `.grad()` now holds as the slot's gradient.
  void adopt_edits();

 protected:
  Buckets& editable_memory() { return memory_; }

 private:
  struct SlotState {
    bool has_gradient = false;
    bool has_left = false;
    bool is_zero = true;  ///< Spares an unused parameter's memory from being cleared at each step.
    int64_t version = 0;
  };

  // For a bucket that has no memory, and for one that has. Its contents are arbitrary at first.
  virtual void allocate(size_t bucket) = 0;
  virtual void let_go(size_t bucket) = 0;

  /// After whole gradients have changed, for a kind that has this rank's shards of them apart.
  virtual void keep_own_shards() const {}

  [[nodiscard]] bool is_attached(size_t slot) const;
  [[nodiscard]] bool is_rewritten(size_t slot) const;

  Buckets& memory_;
  std::vector<SlotState> states_;
};

}  // namespace lockstep::detail
