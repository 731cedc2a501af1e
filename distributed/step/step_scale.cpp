#include <lockstep/distributed/step/step_scale.h>

namespace lockstep::detail {

Weighting StepScale::weigh(const Weighting& weighting, bool is_alone) {
  is_unweighted_ = is_alone;
  return is_alone ? Weighting() : Weighting{weighting.factor / unit_, weighting.counts};
}

void StepScale::close(const StepTotals& totals, const DeviceScalar& loss_factor) {
  mean_loss_ = totals.mean_loss();
  applies_ = has_weight_ = totals.weight.is_above(0);
  divisor_ = is_unweighted_ ? loss_factor : totals.weight * loss_factor / unit_;
}

DeviceScalar StepScale::factor() const {
  return divisor_.is(1) ? 1 : (DeviceScalar(1) / divisor_).where(has_weight_, 0);
}

DeviceScalar StepScale::counted(const DeviceScalar& squares) const {
  return is_unweighted_ ? squares.where(has_weight_, 0) : squares;
}

DeviceScalar StepScale::clip(const DeviceScalar& squares, double max_norm) {
  DeviceScalar norm = squares.square_root() * factor();
  constexpr double kEpsilon = 1e-6;  // As in torch.nn.utils.clip_grad_norm_.
  divisor_ = divisor_ / (DeviceScalar(max_norm) / (norm + kEpsilon)).at_most(1);
  return norm;
}

}  // namespace lockstep::detail
