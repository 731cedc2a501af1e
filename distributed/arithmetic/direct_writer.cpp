#include <ATen/ops/mul.h>

#include <lockstep/distributed/arithmetic/gradient_writer.h>
#include <lockstep/torch_internals/gradient_loan.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail {
namespace {

class DirectWriter final : public GradientWriter {
 public:
  explicit DirectWriter(GradientStore& gradients)
      : memory_(gradients.memory()), gradients_(gradients), loans_(memory_.slots.size()) {}

  /// Of the two products in a layer's backward pass, the one without the weight is the weight's gradient. A wrong guess
  /// costs only a copy, when the loan is recalled.
  at::Tensor lend_for(size_t slot, const at::Tensor& left, const at::Tensor& right) override {
    const Slot& place = memory_.slots[slot];
    if (gradients_.is_in_bucket(slot) || loans_[slot].is_made() || place.gradient.dim() != 2 ||
        place.gradient.options().dtype() != left.dtype() || have_one_storage(left, place.parameter) ||
        have_one_storage(right, place.parameter)) {
      return {};
    }
    const int64_t outer = place.gradient.is_contiguous() ? 0 : 1;
    if (place.gradient.size(outer) != left.size(0) || place.gradient.size(1 - outer) != right.size(1)) return {};
    gradients_.acquire(place.bucket);
    gradients_.note_written(slot);
    return loans_[slot].lend(place.gradient, left.size(0));
  }

  void write(size_t slot, const at::Tensor& gradient, const Weighting& weighting) override {
    // Autograd may still need this memory for another tensor's gradient, so it must not be scaled in place.
    if (weighting.factor.is(1)) gradients_.adopt(slot, gradient);
    gradients_.acquire(memory_.slots[slot].bucket);
    const at::Tensor& home = memory_.slots[slot].gradient;
    const bool is_in_place = gradient.const_data_ptr() == home.const_data_ptr() && gradient.strides() == home.strides();
    if (!is_in_place) loans_[slot].recall();

    at::Tensor place = as_real(home);
    const at::Tensor values = as_real(gradient);
    const DeviceScalar& factor = weighting.factor;
    if (gradients_.is_in_bucket(slot)) {
      // A 16-bit type would round the factor itself.
      place.element_size() < 4 ? place.add_(factor.times(values)) : place.add_(values, factor.value());
    } else if (is_in_place) {
      factor.scale(place);
    } else {
      factor.is(1) ? place.copy_(values) : at::mul_out(place, values, factor.value());
    }
    gradients_.set_has_gradient(slot, true);
  }

  void release() override {
    for (Loan& loan : loans_) loan.recall();
  }

 private:
  const Buckets& memory_;
  GradientStore& gradients_;
  std::vector<Loan> loans_;
};

}  // namespace

std::unique_ptr<GradientWriter> make_direct_writer(GradientStore& gradients) {
  return std::make_unique<DirectWriter>(gradients);
}

}  // namespace lockstep::detail
