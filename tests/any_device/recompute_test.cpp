// Activation checkpointing.

#include <lockstep/models/recompute.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/rand.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/autograd.h>

#include <lockstep/core/autocast.h>

#include "support/sharded.h"

namespace lockstep::testing {
namespace {

/// It draws random numbers, updates statistics, and reads a buffer that it changes, as a spectral norm does.
struct RestlessBlock {
  at::Tensor weight = on_device(seeded({8, 8}, 1)).requires_grad_();
  at::Tensor mean = on_device(at::zeros({8}));
  at::Tensor variance = on_device(at::ones({8}));
  at::Tensor gain = on_device(at::ones({8}));
  at::Generator generator = at::detail::createCPUGenerator(5);
  int runs = 0;

  at::Tensor operator()(const at::Tensor& inputs) {
    RECORD_FUNCTION("a range for a profiler", std::vector<c10::IValue>());
    ++runs;
    gain.add_(on_device(at::rand({8}, generator)));
    const at::Tensor normal =
        at::batch_norm(inputs.mm(weight).to(at::kFloat), {}, {}, mean, variance, true, 0.1, 1e-5, false);
    return at::dropout(normal.mul(gain.clone()).tanh(), 0.3, true).mm(weight).to(at::kFloat);
  }
};

TensorMap traces_of_block(int depth, Precision precision, int expected_runs) {
  world().set_seed(3);
  RestlessBlock block;
  const at::Tensor inputs = on_device(seeded({5, 8}, 2)).requires_grad_();
  const auto once = [&](const at::Tensor& x) { return depth > 0 ? recompute(std::ref(block), x) : block(x); };
  const auto twice = [&](const at::Tensor& x) { return once(once(x).sin()); };
  at::Tensor loss;
  {
    const Autocast autocast(world().device(), precision);
    loss = mean_square(depth > 1 ? recompute(twice, inputs) : twice(inputs));
  }
  loss.backward({}, /*retain_graph=*/true);
  loss.backward();
  EXPECT_EQ(block.runs, expected_runs);
  return {{"loss", loss},
          {"weight", block.weight.grad()},
          {"inputs", inputs.grad()},
          {"mean", block.mean},
          {"gain", block.gain},
          {"variance", block.variance},
          {"next", at::rand({3}, loss.options())}};
}

TEST(RanksRecompute, ChangesNoBitOfGradientsBuffersOrRandomNumbers) {
  for (const Precision precision : {Precision::Float32, Precision::BFloat16}) {
    const TensorMap expected = traces_of_block(0, precision, 2);
    expect_same_tensors(traces_of_block(1, precision, 4), expected, 0);
    expect_same_tensors(traces_of_block(2, precision, 5), expected, 0);
  }
}

TEST(Recompute, FreesActivationsAndStopsAtTheLastThatBackwardNeeds) {
  const at::Tensor inputs = on_device(seeded({4}, 1)).requires_grad_();
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> hidden;
  int ends = 0;
  const at::Tensor outputs = recompute(
      [&](const at::Tensor& x) {
        const at::Tensor doubled = x * 2;
        hidden.push_back(doubled.storage().getWeakStorageImpl());
        at::Tensor result = doubled.sin();
        ++ends;
        return result;
      },
      inputs);
  EXPECT_TRUE(hidden.at(0).expired());
  outputs.sum().backward();
  EXPECT_TRUE(hidden.at(1).expired());
  EXPECT_EQ(ends, 1);
  EXPECT_TRUE(close(inputs.grad(), inputs.mul(2).cos().mul(2)));
}

TEST(Recompute, GoesWithSecondDerivativesInsideAndOutside) {
  const auto gradient = [](bool recomputes) {
    const at::Tensor inputs = on_device(seeded({4}, 1)).requires_grad_();
    const auto force = [](const at::Tensor& x) {
      const at::Tensor slope = torch::autograd::grad({x.sin().pow(3).sum()}, {x}, {}, true, true)[0];
      return std::pair(slope, x.exp());
    };
    const auto [first, second] = recomputes ? recompute(force, inputs) : force(inputs);
    torch::autograd::grad({first.mul(second).sum()}, {inputs}, {}, true, true)[0].square().sum().backward();
    return inputs.grad();
  };
  EXPECT_TRUE(close(gradient(true), gradient(false)));
}

/// The second run has all its tensors while autograd is still at work. Autograd moves to another thread at a depth
/// of 60.
TEST(Recompute, ABlockMayEndInADerivativeStepAfterStep) {
  const auto gradient = [](bool recomputes) {
    const at::Tensor inputs = on_device(seeded({4}, 1)).requires_grad_();
    const auto force = [](const at::Tensor& x) {
      return torch::autograd::grad({x.sin().pow(3).sum()}, {x}, {}, true, true)[0];
    };
    for (int step = 0; step < 70; ++step) mean_square(recomputes ? recompute(force, inputs) : force(inputs)).backward();
    return inputs.grad();
  };
  EXPECT_TRUE(close(gradient(true), gradient(false)));
}

TEST(RanksRecompute, AHookInBackwardIsStillInsideTheScopeOfItsCaller) {
  const at::Tensor leaf = on_device(seeded({4}, 1)).requires_grad_();
  leaf.register_hook([](const at::Tensor& gradient) { world().all_reduce(gradient.clone()); });
  const detail::NarrowScope without_collectives("a test");
  EXPECT_TRUE(throws([&] { leaf.sin().sum().backward(); }, {"inside a test"}));
}

TEST(Recompute, ABlockMayKeepATableThatItMadeTheFirstTime) {
  const at::Tensor inputs = on_device(seeded({4}, 1)).requires_grad_();
  at::Tensor table;
  const auto block = [&](const at::Tensor& x) {
    if (!table.defined()) table = on_device(seeded({4}, 2));
    return x.mul(table).sin();
  };
  recompute(block, inputs).sum().backward();
  EXPECT_TRUE(close(inputs.grad(), inputs.mul(table).cos().mul(table)));
}

TEST(Recompute, ABlockThatCannotRunAgainAlikeIsRefused) {
  const at::Tensor leaf = on_device(seeded({4}, 1)).requires_grad_();
  const auto sine = [](const at::Tensor& x) { return x.mul(2).sin(); };
  EXPECT_TRUE(
      throws([&] { recompute([](const at::Tensor& x) { return x.relu_(); }, leaf * 2); }, {"changes its input"}));

  at::Tensor states = leaf * 2;
  states += recompute(sine, states);
  EXPECT_TRUE(throws([&] { states.sum().backward(); }, {"float32[4]", "changed in place since"}));

  states = leaf * 2;
  states = recompute([&] { return sine(states); });
  EXPECT_TRUE(throws([&] { states.sum().backward(); }, {"read another tensor", "as arguments"}));

  at::Tensor scale = on_device(at::ones({4}));
  states = recompute([&](const at::Tensor& x) { return sine(x * (scale = scale * 2)); }, leaf);
  EXPECT_TRUE(throws([&] { states.sum().backward(); }, {"read another tensor"}));

  int64_t length = 4;
  states = recompute([&](const at::Tensor& x) { return sine(x.slice(0, 0, length--)); }, leaf);
  EXPECT_TRUE(throws([&] { states.sum().backward(); }, {"float32[4]", "float32[3]"}));

  states = recompute([](const at::Tensor& x) { return x.exp().add_(1).sin(); }, leaf);
  EXPECT_TRUE(throws([&] { states.sum().backward(); }, {"backward needs its earlier values"}));
}

}  // namespace
}  // namespace lockstep::testing
