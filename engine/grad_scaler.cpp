#include <lockstep/engine/grad_scaler.h>

#include <cmath>

#include <ATen/ops/_amp_update_scale.h>

#include <lockstep/distributed/step/step.h>

namespace lockstep {

using detail::DeviceScalar;
using detail::fail;

/// Its numbers live on the rank's device, so that a step needs no wait for the overflow's verdict.
class GradScaler::Scale final : public detail::LossScale {
 public:
  Scale(at::Device device, const GradScalerOptions& options) : device_(device), options_(options) {
    const auto check = [](const char* name, double value, double above, double below) {
      if (!(value > above && value < below)) {
        fail("GradScaler's ", name, " must be above ", above, " and below ", below, ", not ", value);
      }
    };
    check("initial_scale", options.initial_scale, 0, std::numeric_limits<float>::max());
    check("growth_factor", options.growth_factor, 1, INFINITY);
    check("backoff_factor", options.backoff_factor, 0, 1);
    check("growth_interval", static_cast<double>(options.growth_interval), 0, INT32_MAX);
    set(options.initial_scale, 0, 0);
  }

  void set(double factor, int64_t good_steps, int64_t skipped_steps) {
    scale = DeviceScalar(factor).tensor(device_, at::kFloat);
    good_run = DeviceScalar(static_cast<double>(good_steps)).tensor(device_, at::kInt);
    skipped = DeviceScalar(static_cast<double>(skipped_steps)).tensor(device_);
  }

  [[nodiscard]] DeviceScalar factor() const override {
    return device_.is_cpu() ? scale.item<double>() : DeviceScalar::pending(scale);
  }

  void update(const DeviceScalar& was_finite) override {
    const at::Tensor overflowed = was_finite.tensor(device_).eq(0).to(at::kFloat);
    at::_amp_update_scale_(scale, good_run, overflowed, options_.growth_factor, options_.backoff_factor,
                           options_.growth_interval);
    // A long run of NaN would otherwise take the scale to 0, from which it never grows.
    scale.clamp_min_(std::numeric_limits<float>::min());
    skipped.add_(overflowed);
  }

  at::Tensor scale, good_run, skipped;

 private:
  at::Device device_;
  GradScalerOptions options_;
};

GradScaler::GradScaler(const DataParallelBase& model, const GradScalerOptions& options)
    : scale_(std::make_shared<Scale>(model.world().device(), options)) {
  add_model(model);
}

void GradScaler::add_model(const DataParallelBase& model) {
  if (model.is_accumulating()) fail("a GradScaler cannot join a model in the middle of a step");
  std::weak_ptr<detail::LossScale>& held = model.detail_step()->loss_scale;
  if (const auto other = held.lock(); other && other != scale_) fail("the model already has a GradScaler");
  held = scale_;
}

double GradScaler::scale() const {
  return scale_->scale.item<double>();
}

int64_t GradScaler::skipped_steps() const {
  return scale_->skipped.item<int64_t>();
}

StateDict GradScaler::state_dict() const {
  StateDict state;
  state.set("scale", scale());
  state.set("steps_since_change", scale_->good_run.item<int64_t>());
  state.set("skipped_steps", skipped_steps());
  return state;
}

void GradScaler::load_state_dict(const StateDict& state) {
  const auto factor = state.get<double>("scale");
  if (!(std::isfinite(factor) && factor > 0)) fail("the saved scale is ", factor, ", but should be above 0");
  scale_->set(factor, state.get<int64_t>("steps_since_change"), state.get<int64_t>("skipped_steps"));
}

}  // namespace lockstep
