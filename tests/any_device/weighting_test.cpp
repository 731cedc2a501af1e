// Ranks of unequal weights give one process's gradient, and autograd never sees the weights.

#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/functional/loss.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/optim/sgd.h>

#include <lockstep/distributed/sync_batch_norm.h>
#include <lockstep/lockstep.h>

#include "support/models.h"

namespace lockstep::testing {
namespace {

/// Rank 0 has most of the 13 rows. With `leaves_one_out`, rank 1 of three or more has none.
at::Tensor unequal_share(const at::Tensor& whole, bool leaves_one_out) {
  const auto start_of = [&](int rank) -> int64_t {
    if (leaves_one_out && rank == 1 && world().size() > 2) ++rank;
    return rank == 0 ? 0 : 13 - (world().size() - rank) * 2;
  };
  return on_device(whole.slice(0, start_of(world().rank()), start_of(world().rank() + 1)));
}

/// A weight that the host knows, or one that only the device does.
Weight rows_in(const at::Tensor& rows, bool as_tensor) {
  return as_tensor ? Weight(rows.new_full({}, rows.size(0))) : Weight(rows.size(0));
}

/// Passes its first input on, and gives the second a gradient of 1, as a mixture of experts does its router's loss.
struct WithAuxiliaryLoss : torch::autograd::Function<WithAuxiliaryLoss> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& values,
                            const at::Tensor& /*auxiliary*/) {
    return values.clone();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 const torch::autograd::variable_list& upstream) {
    return {upstream[0], upstream[0].new_ones({})};
  }
};

at::Tensor routed_loss(const Net& net, const at::Tensor& rows) {
  return mean_square(WithAuxiliaryLoss::apply(net.forward(rows), mean_square(net.forward(rows, 1))));
}

TEST(RanksWeighting, AGradientMadeWithinAutogradCountsAsInPlainLibTorch) {
  const at::Tensor all = seeded({13, Net::kInputs}, 1);
  const Net reference;
  routed_loss(reference, all).backward();
  torch::optim::SGD(reference.parameters(), 1).step();
  for (int choices = 0; choices < 16; ++choices) {
    SCOPED_TRACE(choices);
    const bool as_tensor = (choices & 1) != 0, accumulates = (choices & 2) != 0, clips = (choices & 4) != 0;
    DataParallel model(world(), Net(), {.bucket_bytes = 512, .nominal_weight = choices % 3 == 0 ? 5.0 : 1.0});
    torch::optim::SGD plain(model.parameters(), 1);
    std::unique_ptr<Optimizer> optimizer = std::make_unique<TorchOptimizer>(model, plain);
    if ((choices & 8) != 0) optimizer = std::make_unique<SGD>(model, SGDOptions{.lr = 1});

    at::Tensor rows = unequal_share(all, true);
    if (accumulates && world().rank() == 0) {
      const at::Tensor early = rows.slice(0, 0, 3);
      model.accumulate(routed_loss(model.module(), early), rows_in(early, as_tensor));
      rows = rows.slice(0, 3);
    }
    model.backward(routed_loss(model.module(), rows), rows_in(rows, as_tensor));
    if (clips) model.clip_grad_norm(1e6);
    optimizer->step();
    expect_same_weights(model, reference, 2e-6);
  }
}

TEST(RanksWeighting, BackwardStartsFromOneOrFromTheRanksShare) {
  for (const bool holds_collectives : {false, true}) {
    DataParallel model(world(), Net(), {.holds_collectives = holds_collectives});
    const GradScaler scaler(model, {.initial_scale = 8});
    const at::Tensor rows = unequal_share(seeded({13, Net::kInputs}, 1), false);
    const at::Tensor loss = mean_square(model(rows));
    at::Tensor seed;
    loss.register_hook([&](const at::Tensor& gradient) { seed = gradient; });
    model.backward(loss, rows_in(rows, world().rank() == 0));
    const double share = static_cast<double>(rows.size(0) * world().size()) / 13;
    EXPECT_NEAR(seed.item<double>(), 8 * (holds_collectives ? share : 1), 1e-5);
  }
}

TEST(RanksWeighting, AContrastiveLossOverGatheredRowsHasOneProcesssGradient) {
  const at::Tensor all = seeded({13, Net::kInputs}, 1);
  const Net reference;
  at::cross_entropy_loss(reference.forward(all).mm(reference.forward(all, 1).t()), at::arange(13)).backward();
  for (const bool holds_collectives : {false, true}) {
    for (const bool as_tensor : {false, true}) {
      DataParallel model(world(), Net(), {.bucket_bytes = 512, .holds_collectives = holds_collectives});
      const at::Tensor rows = unequal_share(all, holds_collectives);
      const at::Tensor keys = differentiable_all_gather(world(), model(rows, 1));
      const at::Tensor sum = at::cross_entropy_loss(
          model(rows).mm(keys.t()), unequal_share(at::arange(13), holds_collectives), {}, at::Reduction::Sum);
      model.backward(sum / std::max<int64_t>(rows.size(0), 1), rows_in(rows, as_tensor));
      expect_same_gradients(model, reference, 2e-6);
    }
  }
}

TEST(RanksWeighting, AGeneratorLearnsThroughACriticsSyncBatchNorm) {
  const at::Tensor all = seeded({13, Net::kInputs}, 1);
  const Net reference;
  torch::nn::BatchNorm1d(Net::kOutputs)(reference.forward(all)).exp().mean().backward();
  DataParallel generator(world(), Net());
  const DataParallel critic(world(), SyncBatchNorm1d(world(), Net::kOutputs));
  const at::Tensor rows = unequal_share(all, false);
  generator.backward(critic(generator(rows)).exp().mean(), rows.size(0));
  expect_same_gradients(generator, reference, 1e-5);
}

TEST(RanksWeighting, ClassWeightsCountAsInOneProcess) {
  const at::Tensor inputs = seeded({13, Net::kInputs}, 1);
  const at::Tensor classes = at::tensor({0L, 0L, 0L, 0L, 7L, 1L, 0L, 1L, 2L, 2L, 7L, 2L, 2L});
  const at::Tensor weights = at::tensor({0.1F, 1.0F, 6.0F});
  for (const at::Tensor& targets : {classes, seeded({13, Net::kOutputs}, 2).softmax(1)}) {
    for (const at::Tensor& class_weights : {weights, at::Tensor()}) {
      const int64_t ignored = targets.is_floating_point() ? kIgnoredTarget : 7;
      const Net reference;
      const at::Tensor expected = torch::nn::functional::cross_entropy(
          reference.forward(inputs), targets,
          torch::nn::CrossEntropyLossOptions().weight(class_weights).label_smoothing(0.1).ignore_index(ignored));
      expected.backward();
      torch::optim::SGD(reference.parameters(), 1).step();

      const CrossEntropy loss({.class_weights = class_weights, .label_smoothing = 0.1, .ignored_target = ignored});
      const DataParallel model(world(), Net());
      const DataLoader loader(world(), TensorDataset(inputs, targets), {.global_batch_size = 5});
      auto evaluator = supervised_evaluator(model);
      evaluator.attach("loss", Loss(loss));
      EXPECT_NEAR(evaluator.run(loader).metrics.at("loss"), expected.item<double>(), 1e-5);
      SGD optimizer(model, {.lr = 1});
      supervised_trainer(model, optimizer, loss, {.accumulation_steps = 3}).run(loader);
      expect_same_weights(model, reference, 2e-6);
    }
  }
  EXPECT_TRUE(throws([&] { CrossEntropy({.class_weights = weights.neg()}); }, {"at least 0"}));
  EXPECT_TRUE(
      throws([&] { CrossEntropy({.class_weights = weights.floor(), .label_smoothing = 0.1}); }, {"weight of 0"}));
}

TEST(RanksWeighting, ARankWhoseClassesAllWeighNothingAddsNothing) {
  const at::Tensor inputs = seeded({13, Net::kInputs}, 1);
  const at::Tensor targets = at::tensor({1L, 2L, 1L, 2L, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L});
  const at::Tensor weights = at::tensor({0.0F, 1.0F, 6.0F});
  const Net reference;
  at::cross_entropy_loss(reference.forward(inputs), targets, weights).backward();
  torch::optim::SGD(reference.parameters(), 1).step();

  DataParallel model(world(), Net(), {.holds_collectives = true});
  SGD optimizer(model, {.lr = 1});
  const WeightedLoss loss =
      CrossEntropy({.class_weights = weights})(model(unequal_share(inputs, false)), unequal_share(targets, false));
  model.backward(loss.mean, loss.weight.value_or(0));
  optimizer.step();
  expect_same_weights(model, reference, 2e-6);
}

}  // namespace
}  // namespace lockstep::testing
