#include <lockstep/engine/supervised.h>

#include <forward_list>

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/sgd.h>

#include <lockstep/distributed/optim/sgd.h>
#include <lockstep/engine/data/data_loader.h>
#include <lockstep/handlers/metrics/loss.h>

#include "support/models.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;

/// A third of the targets are padding, so batches of one size hold different numbers of them.
Batch labelled(int64_t rows, uint64_t seed) {
  const at::Tensor classes = seeded({rows}, seed + 1).add(1).mul(1.5).to(at::kLong);
  return {seeded({rows, Net::kInputs}, seed), classes.masked_fill(seeded({rows}, seed + 2).lt(-0.33), kIgnoredTarget)};
}

/// Plain LibTorch, with one step for each batch.
Net trained_alone(const std::vector<Batch>& batches, std::optional<double> max_norm = {}) {
  Net net;
  torch::optim::SGD optimizer(net.parameters(), torch::optim::SGDOptions(0.2).momentum(0.9));
  for (const Batch& batch : batches) {
    optimizer.zero_grad();
    at::cross_entropy_loss(net.forward(batch.inputs), batch.targets).backward();
    if (max_norm) nn::utils::clip_grad_norm_(net.parameters(), *max_norm);
    optimizer.step();
  }
  return net;
}

Batch rows_of(const Batch& batch, int64_t first, int64_t end) {
  return {batch.inputs.slice(0, first, end), batch.targets.slice(0, first, end)};
}

TEST(RanksTrainer, AccumulatesClipsOncePerStepAndWeighsAShortLastWindow) {
  const Batch all = labelled(41, 1);
  const Net reference =
      trained_alone({rows_of(all, 0, 24), rows_of(all, 24, 41), rows_of(all, 0, 24), rows_of(all, 24, 41)}, 0.2);
  for (const bool sharded : {true, false}) {
    const DataParallel model(world(), Net(), kSmallBuckets);
    torch::optim::SGD plain(model.parameters(), torch::optim::SGDOptions(0.2).momentum(0.9));
    std::optional<SGD> fused;
    if (sharded) fused.emplace(model, SGDOptions{.lr = 0.2, .momentum = 0.9});
    const TrainerOptions options{.accumulation_steps = 6, .max_grad_norm = 0.2};
    auto trainer = sharded ? supervised_trainer(model, *fused, cross_entropy, options)
                           : supervised_trainer(model, plain, cross_entropy, options);
    std::vector<int64_t> stepped_at;
    trainer.on(kOptimizerStepped, [&] { stepped_at.push_back(trainer.state().iteration); });
    trainer.run(DataLoader(world(), TensorDataset(all.inputs, all.targets), {.global_batch_size = 4}),
                {.max_epochs = 2});
    EXPECT_EQ(stepped_at, (std::vector<int64_t>{6, 11, 17, 22}));
    expect_same_weights(model, reference, 1e-5);
  }
}

TEST(RanksTrainer, AppliesTheLastWindowOfDataOfUnknownLength) {
  const Batch all = labelled(30, 1);
  std::forward_list<Batch> batches;
  for (const int64_t first : {20, 10, 0})
    batches.push_front({own_rows(all.inputs.narrow(0, first, 10)), own_rows(all.targets.narrow(0, first, 10))});
  const DataParallel model(world(), Net());
  SGD optimizer(model, {.lr = 0.2, .momentum = 0.9});
  supervised_trainer(model, optimizer, cross_entropy, {.accumulation_steps = 2}).run(batches);
  expect_same_weights(model, trained_alone({rows_of(all, 0, 20), rows_of(all, 20, 30)}), 1e-5);
}

TEST(RanksTrainer, RanksWithFewerBatchesContributeNoWeight) {
  for (const uint64_t fewer : {3, 0}) {
    const auto batches_of = [&](int rank) {
      std::vector<Batch> batches(rank == 0 ? 5 : fewer);
      for (uint64_t i = 0; i < batches.size(); ++i) batches[i] = labelled(9, i * 100 + uint64_t{10} * rank);
      return batches;
    };
    std::vector<Batch> merged = batches_of(0);
    for (int rank = 1; rank < world().size(); ++rank) {
      for (size_t i = 0; i < fewer; ++i) {
        merged[i] = {at::cat({merged[i].inputs, batches_of(rank)[i].inputs}),
                     at::cat({merged[i].targets, batches_of(rank)[i].targets})};
      }
    }
    const DataParallel model(world(), Net());
    SGD optimizer(model, {.lr = 0.2, .momentum = 0.9});
    EXPECT_EQ(supervised_trainer(model, optimizer, cross_entropy).run(batches_of(world().rank())).iteration, 5);
    expect_same_weights(model, trained_alone(merged), 1e-5);
    expect_ranks_agree(model);
  }
}

TEST(RanksTrainer, OneSeedGivesEqualWeightsAndDifferentDropout) {
  const auto masks = [] {
    world().set_seed(7);
    const DataParallel model(world(), nn::Sequential(nn::Dropout(0.5), nn::Linear(64, 64)));
    expect_ranks_agree(model);
    return at::stack(world().all_gather(model(at::ones({1, 64})).detach()));
  };
  const at::Tensor outputs = masks();
  for (int rank = 1; rank < world().size(); ++rank) EXPECT_FALSE(outputs[rank].equal(outputs[rank - 1]));
  EXPECT_TRUE(close(masks(), outputs));
  world().set_seed(0);
}

TEST(RanksEvaluator, ScoresTheModelThatRankZeroSavesAndRestoresItsModes) {
  const auto make = [] {
    return nn::Sequential(nn::BatchNorm1d(Net::kInputs), nn::Dropout(0.5), nn::Linear(Net::kInputs, Net::kOutputs));
  };
  const DataParallel model(world(), make());
  model.module()[1]->eval();
  SGD optimizer(model, {.lr = 0.01});
  Batch shard = labelled(16, world().rank());
  shard.inputs += world().rank() % 2 == 0 ? -5 : 5;
  supervised_trainer(model, optimizer, cross_entropy).run(std::vector(10, shard));

  const Batch test = labelled(21, 50);
  auto evaluator = supervised_evaluator(model);
  evaluator.attach("loss", Loss(cross_entropy));
  const auto& state =
      evaluator.run(DataLoader(world(), TensorDataset(test.inputs, test.targets), {.global_batch_size = 5}));
  EXPECT_TRUE(model->is_training() && model.module()[0]->is_training());
  EXPECT_FALSE(model.module()[1]->is_training());
  EXPECT_FALSE(state.output->predictions.defined() && state.output->predictions.requires_grad());

  const TemporaryFolder folder;
  save_weights(model, folder / "model.safetensors");
  nn::Sequential loaded = make();
  load_weights(loaded, world().broadcast((folder / "model.safetensors").string()));
  loaded->eval();
  EXPECT_NEAR(state.metrics.at("loss"),
              at::cross_entropy_loss(loaded->forward(test.inputs), test.targets).item<double>(), 1e-5);
  world().barrier();
}

TEST(RanksTrainer, ReportsTheGlobalLossAndTakesAnyForward) {
  const Batch all = labelled(9, 1);
  const DataParallel model(world(), Net());
  SGD optimizer(model);
  auto trainer = supervised_trainer(model, optimizer, cross_entropy,
                                    {.forward = [&](const at::Tensor& inputs) { return model(inputs, 2); }});
  trainer.run(DataLoader(world(), TensorDataset(all.inputs, all.targets), {.global_batch_size = 9}));
  EXPECT_NEAR(trainer.output().loss.item<double>(),
              at::cross_entropy_loss(Net().forward(all.inputs, 2), all.targets).item<double>(), 1e-6);
}

TEST(RanksTrainer, SwitchesBackToTrainingAfterAHandlerHasEvaluated) {
  DataParallel model(world(), Net());
  SGD optimizer(model);
  std::vector<bool> modes;
  auto trainer = supervised_trainer(model, optimizer, cross_entropy);
  trainer.on(Event::IterationCompleted, [&] {
    modes.push_back(model->is_training());
    model.eval();
  });
  trainer.run(std::vector(3, labelled(9, 1)));
  EXPECT_EQ(modes, std::vector(3, true));
}

TEST(RanksTrainer, ABareCrossEntropyCountsByItsTargets) {
  const Batch all = labelled(24, 1);
  const DataParallel model(world(), Net());
  SGD optimizer(model, {.lr = 0.2, .momentum = 0.9});
  const auto bare = [](const at::Tensor& logits, const at::Tensor& targets) {
    return at::cross_entropy_loss(logits, targets);
  };
  supervised_trainer(model, optimizer, bare, {.accumulation_steps = 2})
      .run(DataLoader(world(), TensorDataset(all.inputs, all.targets), {.global_batch_size = 6}));
  expect_same_weights(model, trained_alone({rows_of(all, 0, 12), rows_of(all, 12, 24)}), 1e-5);
}

TEST(Trainer, ABareLossThatIsNoMeanOverRowsIsRefusedWhereABatchIsDivided) {
  const DataParallel model(World::alone(), Net());
  SGD optimizer(model);
  const auto train = [&](const LossFunction& loss, int64_t accumulation_steps = 2) {
    const Batch batch{seeded({4, Net::kInputs}, 1), seeded({4, Net::kOutputs}, 2)};
    return supervised_trainer(model, optimizer, loss, {.accumulation_steps = accumulation_steps})
        .run(std::vector(2, batch))
        .iteration;
  };
  using Tensor = const at::Tensor&;
  const auto summed = [](Tensor x, Tensor y) { return at::mse_loss(x, y, at::Reduction::Sum) + x.mean(); };
  const auto masked = [](Tensor x, Tensor y) { return x.mul(y.gt(0)).sum() / y.gt(0).sum(); };
  EXPECT_TRUE(throws([&] { train(summed); }, {"a term that is a sum,", "WeightedLoss"}));
  EXPECT_TRUE(throws([&] { train(masked); }, {"a sum divided by a tensor"}));
  EXPECT_EQ(train(summed, 1), 2);
  EXPECT_EQ(train([&](Tensor x, Tensor y) { return WeightedLoss(masked(x, y), y.gt(0).sum()); }), 2);
  EXPECT_EQ(train([&](Tensor x, Tensor) { return x.sum() / x.size(0) + 1e-3 * model->bias.square().sum(); }), 2);
}

/// Its forward pass changes a frozen parameter in a way that no version shows, and counts its calls in a buffer.
struct Distilling : Net {
  [[nodiscard]] at::Tensor forward(const at::Tensor& inputs) const {
    teacher.data().lerp_(heads[0].detach(), 0.5);
    calls.add_(1);
    return Net::forward(inputs) + inputs.matmul(first).matmul(teacher.clone()) / calls.clone();
  }

  at::Tensor teacher = register_parameter("teacher", seeded({kHidden, kOutputs}, 9), /*requires_grad=*/false);
  at::Tensor calls = register_buffer("calls", at::zeros({}));
};

TEST(RanksTrainer, ARankWithoutRowsGetsWhatTheForwardPassChanges) {
  const Batch all{seeded({7, Net::kInputs}, 1), at::arange(7).remainder(Net::kOutputs)};
  Distilling reference;
  torch::optim::SGD plain(reference.parameters(), 0.2);
  for (const int64_t first : {0, 3, 6, 0, 3, 6}) {
    plain.zero_grad();
    const Batch batch = rows_of(all, first, first + 3);
    at::cross_entropy_loss(reference.forward(batch.inputs), batch.targets).backward();
    plain.step();
  }
  const DataParallel model(world(), Distilling());
  SGD optimizer(model, {.lr = 0.2});
  const DataLoader loader(world(), TensorDataset(all.inputs, all.targets), {.global_batch_size = 3});
  supervised_trainer(model, optimizer, cross_entropy).run(loader, {.max_epochs = 2});
  expect_same_weights(model, reference, 1e-5);

  supervised_evaluator(model).run(loader);
  for (const int64_t first : {0, 3, 6}) static_cast<void>(reference.forward(rows_of(all, first, first + 3).inputs));
  expect_same_weights(model, reference, 1e-5);
}

TEST(RanksTrainer, AFrozenParameterThatDiffersBetweenRanksIsRefused) {
  if (world().size() == 1) GTEST_SKIP();
  const Net net;
  net.bias.requires_grad_(false);
  DataParallel model(world(), net);
  net.second.requires_grad_(false);
  const auto step = [&] {
    model.zero_grad();
    model.backward(mean_square(model(seeded({2, Net::kInputs}, 1))), 2);
  };
  for (const auto& [name, frozen] : {NamedTensor{"'bias'", net.bias}, NamedTensor{"'second'", net.second}}) {
    for (int count = 0; count < 2; ++count) {
      frozen.add_(0.1);
      step();
    }
    if (world().rank() != last_rank()) frozen.add_(0.1);
    EXPECT_TRUE(throws(step, {name, "now differs between rank 0 and rank " + std::to_string(last_rank())}));
    model.broadcast_weights();
  }
}

}  // namespace
}  // namespace lockstep::testing
