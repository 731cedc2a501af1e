#include <lockstep/distributed/step/gradient_reads.h>

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <lockstep/core/error.h>

namespace lockstep::detail {
namespace {

using torch::autograd::AutogradMeta;

/// Later releases of LibTorch have these.
void copy_gradient_type([[maybe_unused]] const auto& from, [[maybe_unused]] auto& to) {
  if constexpr (requires { from.grad_dtype_; }) {
    to.grad_dtype_ = from.grad_dtype_;
    to.allow_grad_dtype_mismatch_ = from.allow_grad_dtype_mismatch_;
  }
}

class WatchedMeta final : public AutogradMeta {
 public:
  /// Takes over a leaf's. If that was a view, it stopped being one when it moved into a bucket.
  explicit WatchedMeta(AutogradMeta& leaf) {
    name_ = std::move(leaf.name_);
    grad_ = std::move(leaf.grad_);
    grad_accumulator_ = std::move(leaf.grad_accumulator_);
    fw_grad_ = std::move(leaf.fw_grad_);
    hooks_ = std::move(leaf.hooks_);
    cpp_hooks_list_ = std::move(leaf.cpp_hooks_list_);
    post_acc_grad_hooks_ = std::move(leaf.post_acc_grad_hooks_);
    requires_grad_ = leaf.requires_grad_;
    copy_gradient_type(leaf, static_cast<AutogradMeta&>(*this));
  }

  [[nodiscard]] const at::Tensor& grad() const override {
    if (grad_.defined()) return grad_;
    if (auto* const supplier = dynamic_cast<GradientSupplier*>(post_acc_grad_hooks_.get()))
      supplier->on_missing_gradient();
    if (is_left_out) {
      fail(
          "grad() was read, as an optimizer does, of a tensor outside the model, to which the model's backward() gives "
          "no gradient. To train it, register it as a parameter of the model. For an input's gradient, call "
          "torch::autograd::grad");
    }
    return grad_;
  }

  bool is_left_out = false;
};

}  // namespace

GradientSupplier* supplier_of(const at::Tensor& leaf) {
  return dynamic_cast<GradientSupplier*>(torch::autograd::impl::post_acc_grad_hooks(leaf).get());
}

void watch_gradient_reads(const at::Tensor& parameter) {
  parameter.unsafeGetTensorImpl()->set_autograd_meta(
      std::make_unique<WatchedMeta>(*torch::autograd::impl::materialize_autograd_meta(parameter)));
}

void refuse_missing_gradient(const at::Tensor& leaf) {
  if (leaf.is_view()) return;  // Its record holds more than a WatchedMeta could take over.
  if (dynamic_cast<WatchedMeta*>(torch::autograd::impl::get_autograd_meta(leaf)) == nullptr) watch_gradient_reads(leaf);
  static_cast<WatchedMeta*>(torch::autograd::impl::get_autograd_meta(leaf))->is_left_out = true;
}

}  // namespace lockstep::detail
