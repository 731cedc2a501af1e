#include <lockstep/torch_internals/gradient_loan.h>

#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/record_function.h>

#include <lockstep/distributed/data_parallel.h>

#include "kernels/checks.h"
#include "support/models.h"

namespace lockstep::testing {
namespace {

// Every matrix is square, so that any product could be mistaken for the weight's gradient.
constexpr int64_t kSide = 24;

using Use = std::function<at::Tensor(const at::Tensor& inputs, const at::Tensor& weight)>;

at::Tensor loss_through(const Use& use, const at::Tensor& weight, const at::Tensor& before, int rank) {
  return use(seeded({kSide, kSide}, rank).to(weight.dtype()).mm(before), weight).sin().mean();
}

TEST(RanksGradientLoan, GradientsAreRightHoweverAWeightIsUsed) {
  const std::vector<Use> uses{
      [](const auto& inputs, const auto& weight) { return inputs.mm(weight); },
      [](const auto& inputs, const auto& weight) { return at::linear(inputs, weight, inputs[0]); },
      [](const auto& inputs, const auto& weight) { return weight.mm(inputs); },
      [](const auto& inputs, const auto& weight) { return inputs.mm(weight.mm(weight)); },
      [](const auto& inputs, const auto& weight) { return inputs.mm(weight).tanh().mm(weight.t()); },
      [](const auto& inputs, const auto& weight) { return (inputs * weight).mm(weight) + weight; },
      [](const auto& inputs, const auto& weight) { return weight.addmm(inputs, inputs.cos()); },
      [](const auto& inputs, const auto& weight) { return inputs.t().mm(weight.t().t()); }};
  for (const Use& use : uses) {
    for (const bool by_columns : {false, true}) {
      const auto make = [&](uint64_t seed, at::ScalarType type) {
        const at::Tensor values = seeded({kSide, kSide}, seed).to(type).mul(0.3);
        return (by_columns ? values.t() : values).detach().requires_grad_();
      };
      const Tensors expected{make(1, at::kDouble), make(2, at::kDouble)};
      for (int rank = 0; rank < world().size(); ++rank) {
        loss_through(use, expected[0], expected[1], rank).div(world().size()).backward();
      }
      const Tensors actual{make(1, at::kFloat), make(2, at::kFloat)};
      DataParallel model(world(), module_of({{"weight", actual[0]}, {"before", actual[1]}}), kSmallBuckets);
      for (int micro_batches = 1; micro_batches <= 2; ++micro_batches) {
        model.zero_grad();
        if (micro_batches == 2) model.accumulate(loss_through(use, actual[0], actual[1], world().rank()), 1);
        model.backward(loss_through(use, actual[0], actual[1], world().rank()), 1);
        for (const int i : {0, 1})
          EXPECT_TRUE(close(wide(actual[i].grad()), expected[i].grad(), 1e-6)) << &use - uses.data();
      }
    }
  }
}

TEST(RanksGradientLoan, AGradientThatAHookKeepsStaysAsItWas) {
  const at::Tensor weight = seeded({kSide, kSide}, 1).requires_grad_();
  DataParallel model(world(), module_of({{"weight", weight}}));
  Tensors seen;
  weight.register_hook([&](const at::Tensor& gradient) { seen = {gradient, gradient.clone()}; });
  model.backward(seeded({kSide, kSide}, world().rank()).mm(weight).sin().mean(), 3);
  EXPECT_TRUE(close(seen[0], seen[1]));
}

TEST(RanksGradientLoan, AProductInAHookIsNotLentTheBucket) {
  const at::Tensor weight = seeded({kSide, kSide}, 1).requires_grad_();
  DataParallel model(world(), module_of({{"weight", weight}}));
  const at::Tensor outputs = seeded({kSide, kSide}, world().rank()).mm(weight);
  const void* address = nullptr;
  outputs.register_hook([&](const at::Tensor& gradient) { address = gradient.t().mm(gradient).const_data_ptr(); });
  model.backward(outputs.sin().mean(), 3);
  EXPECT_NE(address, nullptr);
  EXPECT_NE(address, weight.grad().const_data_ptr());
}

TEST(RanksGradientLoan, AProductIsComputedInTheBucket) {
#if !LOCKSTEP_WITH_KERNELS
  GTEST_SKIP() << "this build replaces no products";
#endif
  const at::Tensor weight = seeded({kSide, kSide}, 1).requires_grad_();
  const at::Tensor inputs = seeded({kSide, kSide}, 2);
  DataParallel model(world(), module_of({{"weight", weight}}));
  static thread_local const void* product = nullptr;
  const auto note = [](const at::RecordFunction& call, at::ObserverContext* /*context*/) {
    if (call.name() == std::string_view("aten::mm")) product = call.outputs().at(0).toTensor().const_data_ptr();
  };
  const auto handle = at::addThreadLocalCallback(at::RecordFunctionCallback(nullptr, note).needsOutputs(true));
  model.backward(at::linear(inputs, weight, inputs[0]).sum(), 3);
  at::removeCallback(handle);
  EXPECT_EQ(product == weight.grad().const_data_ptr(), !expects_aten);
  EXPECT_TRUE(close(weight.grad(), inputs.sum(0).expand({kSide, kSide}), 1e-5));
}

TEST(GradientLoan, ARecallMovesTheBorrowerToACopy) {
  const at::Tensor place = at::ones({kSide, kSide});
  detail::Loan loan;
  const at::Tensor borrowed = loan.lend(place, kSide);
  EXPECT_EQ(borrowed.const_data_ptr(), place.const_data_ptr());
  loan.recall();
  place.zero_();
  EXPECT_TRUE(close(borrowed, at::ones({kSide, kSide})));
}

}  // namespace
}  // namespace lockstep::testing
