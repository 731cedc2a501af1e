#include <thread>

#include <ATen/core/Reduction.h>
#include <ATen/ops/binary_cross_entropy.h>
#include <ATen/ops/binary_cross_entropy_with_logits.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/huber_loss.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/smooth_l1_loss.h>
#include <ATen/ops/tensor.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function.h>

#include <lockstep/torch_internals/loss_terms.h>
#include <lockstep/torch_internals/saved_tensor_hooks.h>
#include <lockstep/torch_internals/thread_state.h>

#include "support/testing.h"

namespace lockstep::testing {
namespace {

/// Calls `action` within a backward pass on `device`.
void within_backward(const std::function<void()>& action, at::Device device = at::kCPU) {
  const c10::AutoGradMode with_gradients(true);
  const at::Tensor doubled = at::ones({2}, at::device(device)).requires_grad_().mul(2);
  doubled.register_hook([&](const at::Tensor&) { action(); });
  doubled.sum().backward();
}

/// Each loss of LibTorch's that `find_summed_term` knows. The first two are cross entropies over three targets.
std::vector<at::Tensor> known_losses(int64_t reduction) {
  const at::Tensor scores = seeded({4, 3}, 1).requires_grad_();
  const at::Tensor wanted = seeded({4, 3}, 2).abs();
  const at::Tensor classes = at::tensor({0, 2, -100, 1}, at::kLong);
  return {at::cross_entropy_loss(scores, classes, {}, reduction),
          at::cross_entropy_loss(scores.view({4, 3, 1, 1}), classes.view({4, 1, 1}), {}, reduction),
          at::mse_loss(scores, wanted, reduction),
          at::smooth_l1_loss(scores, wanted, reduction),
          at::huber_loss(scores, wanted, reduction),
          at::binary_cross_entropy(scores.sigmoid(), wanted, {}, reduction),
          at::binary_cross_entropy_with_logits(scores, wanted, {}, {}, reduction)};
}

TEST(TorchInternalsAutograd, EachLossShowsWhetherItIsASum) {
  for (const at::Tensor& loss : known_losses(at::Reduction::Sum))
    EXPECT_EQ(detail::find_summed_term(loss), detail::SummedTerm::Sum) << loss.grad_fn()->name();
  for (const at::Tensor& loss : known_losses(at::Reduction::Mean))
    EXPECT_EQ(detail::find_summed_term(loss), detail::SummedTerm::None) << loss.grad_fn()->name();
}

TEST(TorchInternalsAutograd, ASumIsFoundAmongALossesTerms) {
  using enum detail::SummedTerm;
  const at::Tensor errors = seeded({4, 3}, 1).requires_grad_();
  const at::Tensor count = at::ones({});
  EXPECT_EQ(detail::find_summed_term(errors.mean().add(errors.mean().sub(errors.sum().neg())).to(at::kDouble)), Sum);
  EXPECT_EQ(detail::find_summed_term(errors.sum().div(count)), SumOverTensor);
  for (const at::Tensor& mean :
       {errors.sum().div(4), errors.div(4).sum(), errors.div(count).sum(), errors.mean(at::IntArrayRef{0}).sum()}) {
    EXPECT_EQ(detail::find_summed_term(mean), None) << mean.grad_fn()->name();
  }
}

TEST(TorchInternalsAutograd, AMeanCrossEntropyShowsWhatItDividedBy) {
  const std::vector<at::Tensor> means = known_losses(at::Reduction::Mean);
  EXPECT_TRUE(close(detail::targets_counted_by(means[0]), at::ones({}).mul(3)));
  EXPECT_TRUE(close(detail::targets_counted_by(means[1]), at::ones({}).mul(3)));
  EXPECT_FALSE(detail::targets_counted_by(means[2]).defined());
  EXPECT_FALSE(detail::targets_counted_by(known_losses(at::Reduction::Sum)[0]).defined());
}

TEST(TorchInternalsAutograd, ABackwardPassIsToldFromOneWithinIt) {
  std::vector<int> ids;
  const auto note = [&] {
    EXPECT_TRUE(detail::is_in_backward());
    ids.push_back(detail::backward_pass_id());
  };
  within_backward([&] {
    note();
    within_backward(note);
    note();
  });
  ASSERT_EQ(ids.size(), 3U);
  EXPECT_NE(ids[1], ids[0]);
  EXPECT_EQ(ids[2], ids[0]);
  EXPECT_FALSE(detail::is_in_backward());
  EXPECT_EQ(detail::backward_pass_id(), -1);
}

TEST(TorchInternalsAutograd, TheGraphKeepsWhatThePackHookGivesInASavedTensorsPlace) {
  const at::Tensor parameter = at::ones({2}).requires_grad_();
  const at::Tensor factor = seeded({2}, 1);
  const auto token = std::make_shared<int>();
  at::Tensor product;
  {
    const detail::SavedTensorHooks outer([](const at::Tensor&) -> detail::SavedTensorHooks::Unpack {
      throw std::logic_error("only the innermost hooks are asked");
    });
    const detail::SavedTensorHooks inner(
        [&](const at::Tensor& saved) { return [token, doubled = saved.mul(2)] { return doubled; }; });
    product = parameter.mul(factor);
  }
  EXPECT_EQ(token.use_count(), 2);
  product.add(parameter.mul(factor)).sum().backward();
  EXPECT_TRUE(close(parameter.grad(), factor.mul(3), 1e-6));
  EXPECT_EQ(token.use_count(), 1);
}

TEST(TorchInternalsDevice, BackwardCanBeKeptOnTheCallersThread) {
  if (world().device().is_cpu()) GTEST_SKIP() << "autograd has threads only for other devices";
  const auto thread_of_backward = [] {
    std::thread::id id;
    within_backward([&] { id = std::this_thread::get_id(); }, world().device());
    return id;
  };
  {
    const detail::BackwardOnThisThread here;
    EXPECT_EQ(thread_of_backward(), std::this_thread::get_id());
  }
  EXPECT_NE(thread_of_backward(), std::this_thread::get_id());
}

}  // namespace
}  // namespace lockstep::testing
