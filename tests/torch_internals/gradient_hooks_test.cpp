#include <lockstep/torch_internals/gradient_hooks.h>

#include <string>

#include <ATen/ops/ones.h>

#include <lockstep/torch_internals/loss_graph.h>

#include "support/testing.h"

namespace lockstep::testing {
namespace {

struct Diarist final : detail::GradientListener {
  explicit Diarist(std::string& book) : entries(book) {}
  void on_gradient() override { entries += "gradient "; }
  void on_missing_gradient() override { entries += "missing "; }
  at::Tensor lend_for(const at::Tensor& /*left*/, const at::Tensor& /*right*/) override { return {}; }

  std::string& entries;
};

TEST(TorchInternalsGradients, AListenerHearsOfReadsAndGradientsAndTheLeafKeepsItsOwnHook) {
  const at::Tensor leaf = at::ones({2}).requires_grad_();
  std::string entries;
  leaf.register_hook([](const at::Tensor& gradient) { return gradient.mul(3); });
  detail::set_gradient_listener(leaf, std::make_unique<Diarist>(entries));
  EXPECT_FALSE(leaf.grad().defined());
  EXPECT_EQ(std::exchange(entries, ""), "missing ");
  leaf.sum().backward();
  EXPECT_EQ(leaf.grad().sum().item<int>(), 6);
  EXPECT_EQ(std::exchange(entries, ""), "gradient ");  // Autograd's own look at the gradient is no read.

  detail::set_gradient_listener(leaf, nullptr);
  leaf.sum().backward();
  EXPECT_EQ(entries, "");
  EXPECT_EQ(detail::listener_of(leaf), nullptr);
}

TEST(TorchInternalsGradients, ALossGraphFindsEachLeafOnceAndTellsLibTorchsNodesFromAProgramsCode) {
  const at::Tensor leaf = at::ones({2, 2}).requires_grad_();
  const at::Tensor hidden = leaf.t().mm(leaf).view(-1).narrow(0, 1, 2).clone();
  hidden.select(0, 0).mul_(2);
  const at::Tensor loss = hidden.sum();
  const detail::LossGraph graph(loss);
  ASSERT_EQ(graph.leaves().size(), 1U);
  EXPECT_TRUE(graph.leaves().front().is_same(leaf));

  const at::Tensor plain = leaf.t().mm(leaf).view(-1);
  const at::Tensor total = plain.sum();
  std::string order;
  static_cast<void>(detail::LossGraph(total).after_user_code([&] { order += "at once, "; }));
  plain.register_hook([&](const at::Tensor& /*gradient*/) { order += "hook, "; });
  const auto pending = detail::LossGraph(total).after_user_code([&] { order += "after it"; });
  total.backward();
  EXPECT_EQ(order, "at once, hook, after it");
}

}  // namespace
}  // namespace lockstep::testing
