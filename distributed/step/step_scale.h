#pragma once

#include <limits>

#include <lockstep/distributed/step/device_scalar.h>
#include <lockstep/distributed/step/step_totals.h>

namespace lockstep::detail {

/// The factor by which a GradScaler keeps float16 gradients in range.
class LossScale {
 public:
  virtual ~LossScale() = default;
  [[nodiscard]] virtual DeviceScalar factor() const = 0;

  /// Called after each step, with 1 if its gradients were finite on all ranks, and otherwise 0.
  virtual void update(const DeviceScalar& was_finite) = 0;
};

/// How a micro-batch's gradients enter the step's sums. Autograd never sees it.
struct Weighting {
  DeviceScalar factor = 1;

  /// If 0, they are dropped: a mean over nothing can have a gradient of NaN, which a factor of 0 does not cancel.
  DeviceScalar counts = 1;
};

/// The numbers that turn a step's summed gradients into its mean gradient: weights, the loss scale and clipping. It
/// also says whether the step is applied at all.
class StepScale {
 public:
  /// Before a step's first micro-batch: the weight that counts as 1 in its sums. It is the same on all ranks.
  void count_in(const DeviceScalar& unit) { unit_ = unit; }

  /// What to apply to a micro-batch of `weighting`. That is nothing if it `is_alone` in its step, over all ranks,
  /// since its weight would only be divided out again.
  [[nodiscard]] Weighting weigh(const Weighting& weighting, bool is_alone);

  /// With the totals of all ranks, for gradients that are `loss_factor` times too large.
  void close(const StepTotals& totals, const DeviceScalar& loss_factor);

  void skip_unless(const DeviceScalar& condition) { applies_ = applies_ * condition; }
  void reset() { applies_ = 1; }

  /// Makes `applies` known, for which the host may have to wait.
  void read_back() { applies_ = applies_.value(); }

  /// The squares of the summed gradients, without those of a step that has no weight, which may be NaN.
  [[nodiscard]] DeviceScalar counted(const DeviceScalar& squares) const;

  /// Folds clipping into the divisor, and returns the norm before it. `squares` are those of the summed gradients.
  DeviceScalar clip(const DeviceScalar& squares, double max_norm);

  /// For when the sums have been divided where they lie.
  void note_divided() { divisor_ = 1; }

  /// What the sums still have to be divided by, unless the step is skipped.
  [[nodiscard]] const DeviceScalar& divisor() const { return divisor_; }

  /// The same as a factor, which is 0 for a step without weight.
  [[nodiscard]] DeviceScalar factor() const;

  /// 0 if the step is to be skipped, for lack of weight or for an overflow, and otherwise 1.
  [[nodiscard]] const DeviceScalar& applies() const { return applies_; }

  /// 1 if the latest step had weight on any rank, and otherwise 0.
  [[nodiscard]] const DeviceScalar& has_weight() const { return has_weight_; }
  [[nodiscard]] const DeviceScalar& mean_loss() const { return mean_loss_; }

 private:
  DeviceScalar unit_ = 1;
  bool is_unweighted_ = false;
  DeviceScalar mean_loss_ = std::numeric_limits<double>::quiet_NaN();
  DeviceScalar has_weight_;
  DeviceScalar divisor_ = 1;
  DeviceScalar applies_ = 1;
};

}  // namespace lockstep::detail
