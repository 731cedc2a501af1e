// Sharded gradients and parameters.

#include <ATen/autocast_mode.h>
#include <torch/optim/sgd.h>

#include <lockstep/distributed/sync_batch_norm.h>
#include <lockstep/torch_internals/deferred_tensor.h>

#include "support/sharded.h"

namespace lockstep::testing {
namespace {

constexpr DataParallelOptions kShardedParameters{.sharding = Sharding::Parameters};

/// The last of several ranks has none, and the others have different numbers.
int micro_batches_of(int rank) {
  return rank > 0 && rank == last_rank() ? 0 : 2 - rank % 2;
}

/// Each rank and step leaves out another block.
at::Tensor tower_loss(const Tower& tower, int rank, int step, int part) {
  const at::Tensor inputs = seeded({2 + part, Net::kInputs}, 100 * step + 10 * rank + part);
  return mean_square(tower.forward(inputs.to(tower.tied.device()), (rank + step) % Tower::kBlocks));
}

void take_step(DataParallel<Tower>& model, int step) {
  for (int part = 0; part < micro_batches_of(world().rank()); ++part)
    model.accumulate(tower_loss(model.module(), world().rank(), step, part), 2 + part);
  model.backward({}, 0);
}

void take_reference_step(Tower& tower, int step) {
  tower.zero_grad();
  at::Tensor sum = at::zeros({});
  double weight = 0;
  for (int rank = 0; rank < world().size(); ++rank) {
    for (int part = 0; part < micro_batches_of(rank); ++part) {
      sum = sum + tower_loss(tower, rank, step, part) * (2 + part);
      weight += 2 + part;
    }
  }
  (sum / weight).backward();
}

void descend(Tower& tower, double rate) {
  for (const auto& parameter : tower.named_parameters()) {
    if (parameter->grad().defined() && parameter.key() != "head") parameter->detach().sub_(parameter->grad(), rate);
  }
}

int64_t gathered_count(const std::vector<at::Tensor>& parameters) {
  return std::ranges::count_if(parameters, [](const at::Tensor& parameter) {
    return parameter.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get() != nullptr;
  });
}

TEST(RanksSharding, RanksThatTakeOtherPathsOrNoneTrainAsOneProcessWould) {
  for (DataParallelOptions options : sharding_choices()) {
    for (const bool is_plain : {false, true}) {
      SCOPED_TRACE(name_of(options));
      options.overlap = !is_plain;
      DataParallel model = sharded_tower(options);
      model->recomputes = !is_plain;
      SGD optimizer(model, {.lr = 0.05});
      Tower reference;
      for (int step = 0; step < 3; ++step) {
        take_step(model, step);
        optimizer.step();
        take_reference_step(reference, step);
        descend(reference, 0.05);
      }
      expect_same_weights(model, reference, 2e-6);
    }
  }
}

/// All that a run with every kind of reader leaves, by name.
TensorMap traces_of_tower(const DataParallelOptions& options, std::string_view kind, at::ScalarType type,
                          Precision precision) {
  DataParallel model = sharded_tower(options, type);
  const auto optimizer = tower_optimizer(kind, model);
  const auto forward = [&](const at::Tensor& inputs) { return model(inputs).to(at::kFloat); };
  auto trainer =
      supervised_trainer(model, *optimizer, cross_entropy,
                         {.accumulation_steps = 2, .max_grad_norm = 0.5, .forward = forward, .precision = precision});
  auto evaluator = supervised_evaluator(model, {.forward = forward});
  evaluator.attach("loss", Loss(cross_entropy));
  WeightAverage& average = trainer.attach(WeightAverage(model, {.decay = 0.5}));
  average.use_in(evaluator);
  TensorMap traces;
  const auto keep = [&](const std::string& when, const TensorMap& tensors) {
    for (const auto& [name, tensor] : copies_of(tensors)) traces[detail::concat(when, ' ', name)] = tensor;
  };
  trainer.on(Event::IterationCompleted.once(2), on_rank_zero, [&] { keep("early", weights_of(model)); });
  trainer.on(Event::IterationCompleted.once(4), [&] {
    model->blocks[0][0].detach().t().clamp_(-0.2, 0.2);
    model->blocks[2][1].requires_grad_(false);
  });
  trainer.on(Event::EpochCompleted,
             [&] { keep("evaluation", {{"loss", evaluator.run(tower_batches()).metrics.at("loss").tensor()}}); });
  trainer.run(tower_batches(), {.max_epochs = 2});
  keep("final", weights_of(model));
  keep("state", optimizer->state_dict().contents().tensors);
  const auto swap = average.swap_in();
  if (world().rank() == last_rank()) keep("average", weights_of(model));
  return traces;
}

TEST(RanksSharding, GoesWithEveryRuleClippingEvaluationAndAveraging) {
  for (const char* kind : {"adamw", "rule", "muon"}) {
    const TensorMap expected = traces_of_tower({}, kind, at::kFloat, Precision::Float32);
    for (const DataParallelOptions& options : sharding_choices()) {
      SCOPED_TRACE(name_of(options) + " with " + kind);
      expect_same_tensors(traces_of_tower(options, kind, at::kFloat, Precision::Float32), expected, 2e-5);
    }
  }
}

TEST(RanksSharding, GoesWithSixteenBitParametersAutocastAndCompression) {
  constexpr double kRounding = 0.01;
  for (const auto& [type, precision] :
       {std::pair(at::kBFloat16, Precision::Float32), {at::kFloat, Precision::BFloat16}}) {
    const TensorMap expected = traces_of_tower({}, "sgd", type, precision);
    for (const Sharding sharding : {Sharding::Gradients, Sharding::Parameters}) {
      SCOPED_TRACE(to_string(sharding));
      expect_same_tensors(traces_of_tower({.compression = precision, .sharding = sharding}, "sgd", type, precision),
                          expected, kRounding);
    }
  }
  expect_same_tensors(traces_of_tower(kShardedParameters, "muon", at::kBFloat16, Precision::Float32),
                      traces_of_tower({}, "muon", at::kBFloat16, Precision::Float32), kRounding);
  expect_same_tensors(traces_of_tower(kShardedParameters, "sgd", at::kFloat, Precision::Float16),
                      traces_of_tower({}, "sgd", at::kFloat, Precision::Float16), kRounding);
}

TEST(RanksSharding, OnlyAFewBucketsHaveMemoryAtAnyTime) {
  if (world().size() == 1) GTEST_SKIP();
  int64_t most_while_building = 0;
  DataParallel model(world(),
                     [&] {
                       Tower tower;
                       for (const auto& block : tower.blocks) most_while_building += gathered_count(block);
                       return tower;
                     },
                     {.bucket_bytes = 512, .sharding = Sharding::Parameters});
  EXPECT_EQ(most_while_building, 0);
  EXPECT_EQ(gathered_count(model.parameters()), 0);
  SGD optimizer(model);
  std::vector<at::Tensor> matrices;
  for (const auto& block : model->blocks) matrices.push_back(block[0]);
  for (int step = 0; step < 2; ++step) {
    const at::Tensor loss = tower_loss(model.module(), 0, 0, 0);
    EXPECT_LE(gathered_count(matrices), 3);
    model.backward(loss, 1);
    EXPECT_LE(gathered_count(matrices), 3);
    EXPECT_FALSE(model->tied.mutable_grad().defined());
    optimizer.step();
    EXPECT_EQ(gathered_count(matrices), 0);
  }
  const at::Tensor own = detail::share_of(model->kernel).value().values;
  EXPECT_EQ(world().all_reduce(own.numel()), model->kernel.numel());
  EXPECT_LT(own.numel(), model->kernel.numel());
}

TEST(RanksSharding, AutocastKeepsNoCopyOfAWeightForBackward) {
  if (world().size() == 1) GTEST_SKIP();
  const DataParallel model = sharded_tower(kShardedParameters);
  const at::Tensor inputs = on_device(seeded({2, Tower::kWidth}, 1)).requires_grad_();
  const Autocast autocast(world().device(), Precision::BFloat16);
  const at::Tensor weight = model->blocks[0][0];
  const at::Tensor product = inputs.mm(weight);
  const at::Tensor cached = at::autocast::cached_cast(at::kBFloat16, weight, world().device().type());
  EXPECT_EQ(gathered_count({cached}), 0);
  EXPECT_TRUE(close(cached.clone(), weight.to(at::kBFloat16)));
}

TEST(RanksSharding, OneRankCanRunAndSaveTheModelAfterTheOthersHaveDestroyedIt) {
  const TemporaryFolder folder;
  const Tower reference;
  if (const DataParallel model = sharded_tower(kShardedParameters); world().rank() == 0) {
    save_weights(model, folder / "model");
    expect_same_tensors(load_safetensors(folder / "model").tensors, weights_of(reference), 0);
    const c10::InferenceMode inference;
    for (int pass = 0; pass < 2; ++pass)
      EXPECT_TRUE(close(tower_loss(model.module(), 0, 0, 0), tower_loss(reference, 0, 0, 0), 1e-6));
  }
  world().barrier_async().get();
}

TEST(RanksSharding, WeightsLoadIntoShardsFromAnotherTypeAndOrder) {
  const TemporaryFolder folder;
  const Tower other(at::kDouble);
  for (const at::Tensor& parameter : other.parameters()) parameter.detach().add_(1);
  save_weights(other, folder / "other");
  const DataParallel model = sharded_tower(kShardedParameters);
  static_cast<void>(copies_of(weights_of(model)));  // What is gathered now must not stay.
  EXPECT_TRUE(throws([&] { load_weights(model, folder / "other"); }, {"float64"}));
  load_weights(model, folder / "other", {.convert_types = true});
  for (const auto& [name, tensor] : weights_of(other))
    EXPECT_TRUE(close(weights_of(model).at(name).clone(), tensor.to(at::kFloat))) << name;
}

TEST(RanksSharding, RawMemoryNeedsAGuardAndEditsMustBeAlike) {
  if (world().size() == 1) GTEST_SKIP();
  DataParallel model = sharded_tower(kShardedParameters);
  SGD optimizer(model);
  const at::Tensor bias = model->blocks[3][1].detach();
  const at::Tensor expected = Tower().blocks[3][1];
  EXPECT_THROW(static_cast<void>(bias.const_data_ptr<float>()), c10::Error);
  EXPECT_TRUE(throws([&] { world().broadcast(bias); }, {"sharded parameter", "clone"}));
  EXPECT_TRUE(throws([&] { bias.add_(world().rank()); }, {"'3.bias'", "on rank 1", "kept its values"}));
  EXPECT_TRUE(close(bias.clone(), expected));

  take_step(model, 0);
  const GatheredParameters gathered(model.parameters());
  EXPECT_EQ(gathered_count(model.parameters()), std::ssize(model.parameters()));
  EXPECT_TRUE(!bias.is_cpu() || bias.const_data_ptr<float>()[5] == expected[5].item<float>());
  EXPECT_TRUE(throws([&] { optimizer.step(); }, {"GatheredParameters"}));
}

TEST(RanksSharding, GradientsCanBeMadeWholeAndEdited) {
  for (const DataParallelOptions& options : sharding_choices()) {
    SCOPED_TRACE(name_of(options));
    DataParallel model = sharded_tower(options);
    SGD optimizer(model, {.lr = 0.1});
    Tower reference;
    at::Tensor kept;
    for (int step = 0; step < 2; ++step) {
      take_step(model, step);
      take_reference_step(reference, step);
      model.finish_gradients();
      expect_same_gradients(model, reference, 2e-6);
      kept = model->tied.grad();
      for (const Tower* tower : {&model.module(), &reference}) tower->kernel.grad().fill_(0.5);
      optimizer.step();
      optimizer.zero_grad();
      descend(reference, 0.1);
    }
    expect_same_weights(model, reference, 2e-6);
    EXPECT_TRUE(close(kept, reference.tied.grad(), 2e-6));
  }
}

TEST(RanksSharding, AStepIsDroppedOnAllRanksOrRefused) {
  DataParallel model = sharded_tower({.sharding = Sharding::Gradients});
  SGD optimizer(model, {.lr = 0.1});
  const auto begin_step = [&] {
    world().rank() == 0 ? model.accumulate(tower_loss(model.module(), 0, 9, 0), 5) : model.accumulate({}, 0);
  };
  if (world().size() > 1) {
    begin_step();
    if (world().rank() == 0) model.zero_grad();
    EXPECT_TRUE(throws([&] { model.backward({}, 0); }, {"dropped this step", "on every rank"}));
  }
  begin_step();
  EXPECT_TRUE(throws([&] { optimizer.zero_grad(); }, {"sharded gradients", "the model's"}));
  model.zero_grad();
  take_step(model, 0);
  optimizer.step();
  Tower reference;
  take_reference_step(reference, 0);
  descend(reference, 0.1);
  expect_same_weights(model, reference, 2e-6);
}

TEST(RanksSharding, ATeacherServesRanksThatTrainAStudentThroughSynchronisedNorms) {
  const auto train = [](Sharding sharding) {
    const DataParallel teacher = sharded_tower({.sharding = sharding});
    const auto student = module_of(
        {{"weight", seeded({Net::kInputs, Net::kInputs}, 4)}, {"complex", seeded({9, 2}, 5).view(at::kComplexFloat)}});
    SyncBatchNorm1d norm = student->register_module("norm", SyncBatchNorm1d(world(), Net::kInputs));
    DataParallel model(world(), student, {.bucket_bytes = 1, .sharding = sharding});
    const std::vector<at::Tensor> parameters = model.parameters();
    SGD optimizer(model, {.lr = 0.1});
    for (int step = 0; step < 2; ++step) {
      const at::Tensor inputs = on_device(seeded({3, Net::kInputs}, world().rank() + 7 * step));
      const auto normalised = [&](const at::Tensor& x) { return norm(x.matmul(parameters[0])).tanh(); };
      const at::Tensor outputs = sharding == Sharding::Parameters ? recompute(normalised, inputs) : normalised(inputs);
      const at::Tensor targets = world().rank() == 0 ? teacher(inputs).detach() : inputs;
      model.backward(mean_square(outputs - targets) + mean_square(at::view_as_real(parameters[1])), 3);
      optimizer.step();
    }
    return copies_of(weights_of(model));
  };
  expect_same_tensors(train(Sharding::Parameters), train(Sharding::Optimizer), 2e-6);
}

TEST(RanksSharding, RequestsWaitBehindAnotherModelsTravellingParameters) {
  const DataParallel teacher = sharded_tower({.overlap = false, .sharding = Sharding::Parameters});
  DataParallel student(world(), Net(), {.bucket_bytes = 1, .overlap_parameters = true});
  SGD optimizer(student);
  const at::Tensor expected = Tower().blocks[0][0];
  for (int step = 0; step < 20; ++step) {
    student.backward(mean_square(student(on_device(seeded({2, Net::kInputs}, step)))), 1);
    optimizer.step();
    if (world().rank() == 0) {
      EXPECT_TRUE(close(copies_of(weights_of(teacher)).at("0.weight"), expected));
    }
    world().barrier();
  }
}

TEST(RanksSharding, WhatCannotWorkIsRefusedByName) {
  const DataParallel model = sharded_tower({.sharding = Sharding::Gradients});
  torch::optim::SGD sgd(model.parameters(), 0.1);
  EXPECT_TRUE(throws([&] { TorchOptimizer(model, sgd); }, {"torch::optim", "sharded gradients"}));
  if (!has_equal_nodes()) {
    EXPECT_TRUE(throws([] { sharded_tower({.shard_within_node = true}); }, {"same number of ranks on each node"}));
  }
  if (world().size() == 1) return;
  const auto mixed = [] { DataParallel(world(), Net(), {.sharding = kShardings.at(world().rank() % 2)}); };
  EXPECT_TRUE(throws(mixed, {"different models", "sharding gradients"}));
}

TEST(RanksSharding, AutocastGetsTheBitsOfTheWholeModelAfterEveryChange) {
  for (const Precision precision : {Precision::BFloat16, Precision::Float16}) {
    const DataParallel model = sharded_tower(kShardedParameters);
    Tower whole;
    whole.to(world().device());
    const auto expect_same_outputs = [&] {
      const at::Tensor inputs = on_device(seeded({2, Tower::kWidth}, 1));
      const Autocast autocast(world().device(), precision);
      for (const size_t index : {0, 1, 5, 0}) {
        const auto output = [&, index](const Tower& tower) {
          const std::vector<at::Tensor>& block = tower.blocks[index];
          return at::linear(inputs, block[0], block[1]).mul(block[1]).mm(block[0].t().slice(1, 2, 9));
        };
        EXPECT_TRUE(close(output(model.module()), output(whole))) << index;
      }
    };
    expect_same_outputs();
    for (const Tower* tower : {&model.module(), &whole}) tower->blocks[0][0].detach().mul_(3);
    for (const Tower* tower : {&model.module(), &whole}) tower->blocks[5][1].detach().neg_();
    expect_same_outputs();
    const c10::InferenceMode inference;
    expect_same_outputs();
  }
}

}  // namespace
}  // namespace lockstep::testing
