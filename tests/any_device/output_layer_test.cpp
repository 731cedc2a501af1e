// A linear layer that is joined with its cross entropy, against the two apart in float64.

#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/linear.h>
#include <torch/csrc/autograd/autograd.h>

#include <lockstep/kernels/linear_cross_entropy.h>

#include "support/sharded.h"

namespace lockstep::testing {
namespace {

/// Every third is ignored.
at::Tensor some_classes(int64_t rows, int64_t classes) {
  const at::Tensor places = at::arange(rows);
  return places.mul(7919).add(classes - 7920).remainder(classes).masked_fill(places.remainder(3).eq(0), kIgnoredTarget);
}

struct OutputCase {
  int64_t rows = 40;
  int64_t classes = 300;
  std::array<bool, 3> trains = {true, true, true};  ///< The features, the weight and the bias.
  at::ScalarType weight_type = at::kFloat;
  double spread = 1;
  double scale = 1;
  std::optional<double> cap = {};
  bool knows_targets = true;
  Precision precision = Precision::Float32;
  double tolerance = 1e-5;
};

/// The tolerance is relative to the largest element in each row of a gradient, so that rare classes count too.
void expect_as_apart(const OutputCase& it) {
  constexpr int64_t kWidth = 9;
  const std::vector values{seeded({it.rows, kWidth}, 1).mul(it.spread), seeded({it.classes, kWidth}, 2, it.weight_type),
                           seeded({it.classes}, 3)};
  const at::Tensor targets = some_classes(it.rows, it.classes);
  std::vector<at::Tensor> own;
  std::vector<at::Tensor> wide;
  for (size_t place = 0; place < values.size(); ++place) {
    own.push_back(on_device(values[place]).detach().requires_grad_(it.trains[place]));
    wide.push_back(values[place].to(at::kDouble).requires_grad_());
  }
  const at::Tensor logits = at::linear(wide[0], wide[1], wide[2]).mul(it.scale);
  const at::Tensor expected = at::cross_entropy_loss(it.cap ? logits.tanh().mul(*it.cap) : logits, targets);
  expected.mul(1000).backward();

  std::optional<Autocast> autocast(std::in_place, world().device(), it.precision);
  const at::Tensor loss =
      detail::mean_linear_cross_entropy(own[0], {own[1], own[2], it.scale, it.cap}, on_device(targets),
                                        it.knows_targets ? targets : at::Tensor(), kIgnoredTarget);
  autocast.reset();
  EXPECT_TRUE(close(loss, expected.to(at::kFloat), it.tolerance * it.spread));
  if (loss.requires_grad()) loss.mul(1000).backward();
  for (size_t place = 0; place < values.size(); ++place) {
    ASSERT_EQ(own[place].grad().defined(), it.trains[place]);
    if (!it.trains[place] || values[place].numel() == 0) continue;
    const at::Tensor wanted = wide[place].grad();
    const at::Tensor size = wanted.abs().amax(-1, true).add(1e-6);
    EXPECT_TRUE(close(own[place].grad().cpu().to(at::kDouble).div(size), wanted.div(size), it.tolerance * it.spread))
        << "gradient " << place;
  }
}

TEST(OperatorsOutputLayer, MatchesFloat64OverSeveralChunksAndBlocks) {
  for (const bool knows_targets : {true, false}) {
    expect_as_apart({.rows = 800, .classes = 2049, .knows_targets = knows_targets});
    expect_as_apart({.rows = 800,
                     .classes = 2049,
                     .trains = {true, false, false},
                     .weight_type = at::kBFloat16,
                     .knows_targets = knows_targets});
  }
  expect_as_apart({.classes = 5000, .spread = 40});
}

TEST(RanksOutputLayer, MatchesFloat64WhateverIsTrainedOrSkipped) {
  if (world().rank() != 0) return;
  for (const bool knows_targets : {true, false}) {
    expect_as_apart({.classes = 17000, .knows_targets = knows_targets});
    expect_as_apart({.scale = 0.4, .cap = 3, .knows_targets = knows_targets});
    expect_as_apart({.rows = 1, .knows_targets = knows_targets});  // It has no label.
    expect_as_apart({.rows = 0, .knows_targets = knows_targets});
  }
  expect_as_apart({.rows = 3200, .classes = 20});
  expect_as_apart({.classes = 9000, .trains = {true, false, false}, .weight_type = at::kHalf, .cap = 2});
  expect_as_apart({.trains = {false, false, true}, .scale = -2});
  expect_as_apart({.trains = {false, false, false}});
}

TEST(RanksOutputLayer, KeepsSmallGradientsUnderAutocast) {
  if (world().rank() != 0) return;
  expect_as_apart({.rows = 5, .classes = 70000, .precision = Precision::Float16, .tolerance = 0.01});
  expect_as_apart({.rows = 5, .classes = 9000, .precision = Precision::BFloat16, .tolerance = 0.08});
}

TEST(OutputLayer, HasSecondDerivativesAndASecondBackwardPass) {
  const at::Tensor targets = some_classes(6, 20).view({2, 3});
  const auto gradients = [&](bool is_joined) {
    const at::Tensor features = seeded({2, 3, 4}, 1, at::kDouble).requires_grad_();
    const at::Tensor weight = seeded({20, 4}, 2, at::kDouble).requires_grad_();
    weight.register_hook([](const at::Tensor& gradient) { return gradient * 2; });
    const auto loss = [&] {
      return is_joined ? linear_cross_entropy(features, weight, {}, targets).mean
                       : cross_entropy(at::linear(features, weight).flatten(0, 1), targets.flatten()).mean;
    };
    const at::Tensor twice = loss().mul(3);
    twice.backward({}, /*retain_graph=*/true);
    twice.backward();
    torch::autograd::grad({loss()}, {features}, {}, true, /*create_graph=*/true)[0].square().sum().backward();
    return TensorMap{{"features", features.grad()}, {"weight", weight.grad()}};
  };
  expect_same_tensors(gradients(true), gradients(false), 1e-12);
}

TEST(OutputLayer, NamesWhatIsWrongWithItsArguments) {
  const at::Tensor features = seeded({2, 4}, 1);
  const at::Tensor weight = seeded({20, 4}, 2);
  const at::Tensor targets = at::arange(2);
  const auto refuses = [&](const at::Tensor& matrix, const at::Tensor& bias, const at::Tensor& classes,
                           const std::string& why) {
    return throws([&] { linear_cross_entropy(features, matrix, bias, classes); }, {why});
  };
  EXPECT_TRUE(refuses(weight, {}, targets + 19, "Target 20 is out of bounds"));
  EXPECT_TRUE(refuses(weight, {}, targets - 1, "Target -1 is out of bounds"));
  EXPECT_TRUE(refuses(weight.t(), {}, targets, "a weight [classes, width], but got float32[2, 4] and float32[4, 20]"));
  EXPECT_TRUE(refuses(weight, weight[0], targets, "a bias for each of 20 classes"));
  EXPECT_TRUE(refuses(weight, {}, at::arange(3), "an int64 target for each position"));
}

/// Its output layer is its embedding.
struct TiedWords : torch::nn::Module {
  static constexpr int64_t kWords = 150;
  at::Tensor words = register_parameter("words", seeded({kWords, 6}, 1));
  at::Tensor mixing = register_parameter("mixing", seeded({6, 6}, 2));

  [[nodiscard]] at::Tensor features(const at::Tensor& ids) const {
    return at::embedding(words, ids).matmul(mixing).tanh();
  }
};

TEST(RanksOutputLayer, TrainsATiedWeightWithAnySharding) {
  const at::Tensor ids = at::arange(44).square().remainder(TiedWords::kWords).view({11, 4});
  const at::Tensor targets = some_classes(44, TiedWords::kWords).view({11, 4});
  targets.narrow(0, 0, 2).fill_(kIgnoredTarget);
  const auto trained = [&](Sharding sharding, const auto& loss) {
    const DataParallel model(world(), [] { return TiedWords(); }, {.bucket_bytes = 512, .sharding = sharding});
    SGD optimizer(model, {.lr = 0.5});
    supervised_trainer(model, optimizer, [&](const Batch& batch) { return loss(model.module(), batch); },
                       {.accumulation_steps = 2})
        .run(DataLoader(world(), TensorDataset(ids, targets), {.global_batch_size = 3}));
    return copies_of(weights_of(model));
  };
  const TensorMap expected = trained(Sharding::Optimizer, [](const TiedWords& model, const Batch& batch) {
    return cross_entropy(at::linear(model.features(batch.inputs), model.words).flatten(0, 1), batch.targets.flatten());
  });
  const auto joined = [](const TiedWords& model, const Batch& batch) {
    return linear_cross_entropy(model.features(batch.inputs), model.words, {}, batch.targets);
  };
  for (const Sharding sharding : kShardings) expect_same_tensors(trained(sharding, joined), expected, 1e-5);
  const auto recomputed_and_bare = [&](const TiedWords& model, const Batch& batch) {
    return recompute([&model, joined, batch](const at::Tensor&) { return joined(model, batch).mean; }, batch.inputs);
  };
  expect_same_tensors(trained(Sharding::Parameters, recomputed_and_bare), expected, 1e-5);
}

}  // namespace
}  // namespace lockstep::testing
