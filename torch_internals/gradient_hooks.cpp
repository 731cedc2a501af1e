#include <lockstep/torch_internals/gradient_hooks.h>

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <lockstep/core/error.h>

namespace lockstep::detail {
namespace {

using torch::autograd::AutogradMeta;

/// A leaf's autograd record, which sees the reads of `.grad()`.
struct WatchedMeta final : AutogradMeta {
  /// If the leaf was a view, it stopped being one when it moved into a bucket.
  explicit WatchedMeta(AutogradMeta& leaf) {
    // This names every field, so it stops compiling when LibTorch adds one that would be dropped.
    auto& [name, gradient, function, accumulator, forward_gradient, hooks, cpp_hooks, hook_after, is_trained, retains,
           is_view, output, gradient_type, allows_other_type, mutex] = leaf;
    name_ = std::move(name);
    grad_ = std::move(gradient);
    grad_accumulator_ = std::move(accumulator);
    fw_grad_ = std::move(forward_gradient);
    hooks_ = std::move(hooks);
    cpp_hooks_list_ = std::move(cpp_hooks);
    post_acc_grad_hooks_ = std::move(hook_after);
    requires_grad_ = is_trained;
    grad_dtype_ = gradient_type;
    allow_grad_dtype_mismatch_ = allows_other_type;
  }

  [[nodiscard]] const at::Tensor& grad() const override {
    if (grad_.defined()) return grad_;
    if (listener) listener->on_missing_gradient();
    if (is_left_out) {
      fail(
          "grad() was read, as an optimizer does, of a tensor outside the model, to which the model's backward() gives "
          "no gradient. To train it, register it as a parameter of the model. For an input's gradient, call "
          "torch::autograd::grad");
    }
    return grad_;
  }

  std::unique_ptr<GradientListener> listener;
  bool is_left_out = false;
};

struct CallListener final : torch::autograd::PostAccumulateGradHook {
  void operator()(const at::Tensor& leaf) override { listener_of(leaf)->on_gradient(); }
};

WatchedMeta& watched_meta_of(const at::Tensor& leaf) {
  AutogradMeta* const meta = torch::autograd::impl::materialize_autograd_meta(leaf);
  if (auto* const watched = dynamic_cast<WatchedMeta*>(meta)) return *watched;
  leaf.unsafeGetTensorImpl()->set_autograd_meta(std::make_unique<WatchedMeta>(*meta));
  return watched_meta_of(leaf);
}

}  // namespace

void set_gradient_listener(const at::Tensor& leaf, std::unique_ptr<GradientListener> listener) {
  WatchedMeta& meta = watched_meta_of(leaf);
  meta.post_acc_grad_hooks_ = listener ? std::make_unique<CallListener>() : nullptr;
  meta.listener = std::move(listener);
  meta.is_left_out = false;
}

GradientListener* listener_of(const at::Tensor& leaf) {
  const auto* const meta = dynamic_cast<WatchedMeta*>(torch::autograd::impl::get_autograd_meta(leaf));
  return meta != nullptr ? meta->listener.get() : nullptr;
}

void refuse_missing_gradient(const at::Tensor& leaf) {
  // A view's record holds more than a WatchedMeta could take over.
  if (!leaf.is_view()) watched_meta_of(leaf).is_left_out = true;
}

}  // namespace lockstep::detail
