// Models that do what most do not: they train as in one process, or are told of.

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/embedding.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <lockstep/lockstep.h>

#include "support/models.h"

namespace lockstep::testing {
namespace {

TEST(RanksModels, ATrainableTensorOutsideTheModelIsToldOfOnce) {
  DataParallel model(world(), Net());
  const DataParallel critic(world(), module_of({{"w", seeded({Net::kOutputs}, 2)}}));
  const auto train_with = [&](const at::Tensor& factor) {
    for (int step = 0; step < 6; ++step) {
      model.backward(mean_square(model(on_device(seeded({4, Net::kInputs}, 1))) * factor), 4);
      model.zero_grad();
    }
  };
  EXPECT_EQ(warnings_of([&] { train_with(critic.parameters()[0]); }), "");
  EXPECT_TRUE(warns_once([&] { train_with(on_device(at::ones({1})).requires_grad_()); }, {"outside", "float32[1]"}));
}

TEST(RanksModels, AForwardPassThatEditsAParameterIsRefusedOnSeveralRanks) {
  for (const bool is_sharded : {true, false}) {
    for (const int first_edit : {0, 3}) {
      DataParallel model(world(), module_of({{"other", seeded({3}, 1)}, {"table", seeded({8, 3}, 2).add(2)}}));
      const at::Tensor table = model.parameters()[1];
      torch::optim::SGD plain(model.parameters(), 0.01);
      std::optional<SGD> sharded;
      if (is_sharded) sharded.emplace(model, SGDOptions{.lr = 0.01});
      const auto train = [&] {
        for (int step = 0; step < 4; ++step) {
          const auto options = torch::nn::functional::EmbeddingFuncOptions().max_norm(
              step >= first_edit ? std::optional(1.0) : std::nullopt);
          const at::Tensor row = on_device(at::full({1}, world().rank(), at::kLong));
          model.backward(torch::nn::functional::embedding(row, table, options).sum(), 1);
          sharded ? sharded->step() : static_cast<void>(plain.step());
          model.zero_grad();
        }
      };
      if (world().size() > 1) {
        EXPECT_TRUE(throws(train, {"'table' has been edited", "max_norm"}));
      } else {
        train();
        // The row is cut to a norm of 1 once, and each step takes the rate from it.
        const at::Tensor uncut = seeded({8, 3}, 2)[0].add(2 - 0.01 * first_edit);
        EXPECT_TRUE(close(table[0], uncut.div(uncut.norm()).sub(0.01 * (4 - first_edit)), 1e-5));
      }
    }
  }
}

TEST(RanksModels, AnEditAlikeOnAllRanksIsAccepted) {
  const at::Tensor all = seeded({10, Net::kInputs}, 1);
  const Net reference;
  torch::optim::SGD plain(reference.parameters(), 0.5);
  DataParallel model(world(), Net());
  SGD optimizer(model, {.lr = 0.5});
  for (int step = 0; step < 3; ++step) {
    plain.zero_grad();
    mean_square(reference.forward(all)).backward();
    plain.step();
    model.backward(mean_square(model(on_device(own_rows(all)))), own_rows(all).size(0));
    optimizer.step();
    for (const at::Tensor& weight : {reference.first, model->first}) weight.detach().clamp_(-0.1, 0.1);
  }
  expect_same_weights(model, reference, 1e-6);
}

TEST(RanksModels, AnInfinityOrANanHidesNoEdit) {
  if (world().size() == 1) GTEST_SKIP() << "one rank cannot differ from itself";
  for (const double edit : {2.0, static_cast<double>(NAN)}) {
    const at::Tensor bias = at::tensor({-INFINITY, 1.0F, 1.0F});
    DataParallel model(world(), module_of({{"bias", bias}}));
    const auto step = [&] {
      model.zero_grad();
      model.backward(model.parameters()[0][2], 1);
    };
    step();
    step();
    if (world().rank() == 1) model.parameters()[0].detach()[1].fill_(edit);
    EXPECT_TRUE(throws(step, {"'bias' has been edited"}));
  }
}

/// A lone rank takes over the memory of autograd's gradients, which an addition gives to both of its operands.
TEST(RanksModels, ParametersThatAreAddedThroughViewsKeepTheirOwnGradients) {
  const auto make = [] {
    return module_of({{"a", seeded({4, 16}, 1)}, {"b", seeded({4, 16}, 2)}, {"c", seeded({64}, 3)}});
  };
  const auto loss_of = [](const std::vector<at::Tensor>& in) {
    return mean_square(in[2].sin() + in[0].view({-1}) + in[1].view({-1}));
  };
  const auto reference = make();
  loss_of(reference->parameters()).backward();
  for (const int weight : {1, 8}) {
    DataParallel model(world(), make(), {.bucket_bytes = 64});
    model.accumulate(loss_of(model.parameters()), weight);
    model.backward(loss_of(model.parameters()), weight);
    expect_same_gradients(model, reference);
  }
}

/// Python's optimizers take a complex number for two real ones, so the reference holds it so.
TEST(RanksModels, ComplexParametersTrainAndResume) {
  const at::Tensor all = at::view_as_complex(seeded({10, 5, 2}, 1));
  const auto loss_of = [](const at::Tensor& rows, const at::Tensor& modes, const at::Tensor& gain) {
    return mean_square(rows.mm(modes.conj()).mul(gain).abs());
  };
  const at::Tensor pairs = seeded({5, 23, 2}, 2).requires_grad_();
  const at::Tensor gain = seeded({23}, 3).requires_grad_();
  const auto make = [&] {
    return module_of({{"modes", at::view_as_complex(pairs.detach()).clone()}, {"gain", gain.detach().clone()}});
  };
  torch::optim::AdamW plain({pairs, gain}, 0.05);
  StateDict weights;
  StateDict moments;
  for (int step = 0; step < 3; ++step) {
    DataParallel model(world(), make());
    AdamW optimizer(model, {.lr = 0.05});
    if (step > 0) {
      model.load_state_dict(weights);
      optimizer.load_state_dict(moments);
    }
    plain.zero_grad();
    loss_of(all, at::view_as_complex(pairs), gain).backward();
    const double norm = pairs.grad().square().sum().add(gain.grad().square().sum()).sqrt().item<double>();
    plain.step();

    const std::vector<at::Tensor> own = model.parameters();
    for (const at::Tensor& rows : own_rows(all).tensor_split(step == 1 ? 2 : 1))
      model.accumulate(loss_of(on_device(rows), own[0], own[1]), rows.size(0));
    model.backward({}, 0);
    if (step == 2) {
      EXPECT_NEAR(model.clip_grad_norm(1e6).item<double>(), norm, 1e-5);
      model.finish_gradients();
      EXPECT_TRUE(close(own[0].grad(), at::view_as_complex(pairs.grad()), 1e-6));
    }
    optimizer.step();
    EXPECT_TRUE(close(own[0], at::view_as_complex(pairs), 1e-5));
    EXPECT_TRUE(close(own[1], gain, 1e-5));
    weights = model.state_dict();
    moments = StateDict(detail::decode_safetensors(
        world().broadcast(detail::EncodedSafetensors(optimizer.state_dict().contents()).bytes())));
  }
}

TEST(RanksModels, Complex128IsRefusedByACheckpointerBeforeTheFirstStep) {
  const TemporaryFolder folder;
  DataParallel model(world(), module_of({{"modes", at::ones({2}, at::kComplexDouble)}}));
  Engine<int> engine(world(), [](int /*batch*/) { ADD_FAILURE() << "a step ran"; });
  engine.track("model", model);
  engine.attach(Checkpointer({.folder = folder / "run"}));
  EXPECT_TRUE(throws([&] { engine.run(std::vector{1}); }, {"cannot save 'modes'", "complex64"}));
}

struct WithPositions : torch::nn::Module {
  at::Tensor weight = register_parameter("weight", at::ones({1}));
  at::Tensor positions = register_buffer("positions", at::arange(2.0));
  at::Tensor calls = register_buffer("calls", at::zeros({}));

  at::Tensor forward(const at::Tensor& rows) const {
    if (rows.size(1) > positions.size(0)) positions.set_data(at::arange(rows.size(1), rows.options()));
    calls.add_(world().rank() + 1);
    return rows.mul(weight).add(positions.slice(0, 0, rows.size(1)));
  }
};

TEST(RanksModels, ACacheThatGrowsOnOneRankEvaluatesAndResumes) {
  const TemporaryFolder folder;
  for (const int grower : {last_rank(), 0}) {
    const at::Tensor rows = at::ones({1, world().rank() == grower ? 5 : 2});
    const std::vector<Batch> data{{rows, rows}};
    for (const int64_t epochs : {1, 2}) {
      DataParallel model(world(), WithPositions());
      SGD optimizer(model);
      auto trainer = supervised_trainer(model, optimizer, mean_squared_error);
      trainer.attach(
          Checkpointer({.folder = folder / (grower == 0 && world().size() > 1 ? "first" : "last"), .resume = true}));
      EXPECT_EQ(trainer.run(data, {.max_epochs = epochs}).resumed, epochs == 2);
      model.eval();
      EXPECT_EQ(model->calls.item<int64_t>(), epochs);
      const at::Tensor predictions = supervised_evaluator(model).run(data).output->predictions;
      EXPECT_TRUE(close(predictions[0], at::arange(rows.size(1), at::kFloat).add(model->weight.cpu()), 1e-6));
    }
    if (world().size() == 1) return;
  }
}

TEST(RanksModels, ACacheThatHasGrownSinceItWasSavedStays) {
  DataParallel model(world(), WithPositions());
  const StateDict saved(detail::decode_safetensors(detail::EncodedSafetensors(model.state_dict().contents()).bytes()));
  model(on_device(at::ones({1, 5})));
  model.load_state_dict(saved);
  EXPECT_EQ(model->calls.item<int64_t>(), 0);
  EXPECT_TRUE(close(model->positions, at::arange(5.0), 0));
  model->positions.add_(1);
  EXPECT_TRUE(throws([&] { model.load_state_dict(saved); }, {"'positions'"}));
}

TEST(RanksModels, AnAverageOfBuffersFollowsACacheThatGrows) {
  DataParallel model(world(), WithPositions());
  WeightAverage average(model, {.buffers = true});
  WeightAverage resumed(model, {.buffers = true});
  model(on_device(at::ones({1, 5})));
  average.update();
  resumed.load_state_dict(average.state_dict());
  {
    const auto swapped = resumed.swap_in();
    EXPECT_TRUE(close(model->positions, at::arange(5.0), 0));
    model(on_device(at::ones({1, 7})));
  }
  EXPECT_TRUE(close(model->positions, at::arange(7.0), 0));
}

TEST(RanksModels, ABatchNormGivenOneRowNamesTheWaysOut) {
  const DataParallel model(world(), torch::nn::BatchNorm1d(3));
  const at::Tensor row = on_device(at::ones({1, 3}));
  const std::vector<std::string> advice{"more than 1 value", "drop_last", "SyncBatchNorm"};
  EXPECT_TRUE(throws([&] { model(row); }, advice));
  SGD optimizer(model);
  auto trainer = supervised_trainer(model, optimizer, mean_squared_error,
                                    {.forward = [&](const at::Tensor& rows) { return model->forward(rows); }});
  EXPECT_TRUE(throws([&] { trainer.run(std::vector<Batch>{{row, row}}); }, advice));
}

TEST(RanksUnusedParameters, OneThatNoRankUsedHasOnlyItsOwnGradientLater) {
  for (const int64_t idle : {0, 1}) {
    DataParallel model(world(), module_of({{"first", at::zeros({2048})}, {"second", at::zeros({2048})}}));
    SGD optimizer(model, {.lr = 1});
    const std::vector<at::Tensor> weights = model.parameters();
    model.backward(weights[1 - idle].sum(), 1);
    optimizer.step();
    optimizer.zero_grad();
    model.backward(weights[world().rank() == 0 ? idle : 1 - idle].sum(), 1);
    optimizer.step();
    EXPECT_TRUE(close(weights[idle], at::full({2048}, -1.0 / world().size()), 1e-6));
  }
}

TEST(RanksModels, ShardedLinearLayersOfManyBucketsTrainOnFewRows) {
  const auto layers = [] {
    std::vector<NamedTensor> weights(8);
    for (size_t layer = 0; layer < weights.size(); ++layer)
      weights[layer] = {detail::concat('w', layer), seeded({24, 24}, layer) / 3};
    return module_of(weights);
  };
  const auto loss_of = [](const std::vector<at::Tensor>& weights, at::Tensor rows) {
    for (const at::Tensor& weight : weights) rows = rows.mm(weight.t()).tanh();
    return mean_square(rows);
  };
  const at::Tensor all = seeded({8, 24}, 100);
  const auto reference = layers();
  loss_of(reference->parameters(), all).backward();
  torch::optim::SGD(reference->parameters(), 1).step();

  DataParallel model(world(), layers(), {.bucket_bytes = 512, .sharding = Sharding::Parameters});
  SGD optimizer(model, {.lr = 1});
  model.backward(loss_of(model.parameters(), on_device(own_rows(all))), own_rows(all).size(0));
  optimizer.step();
  expect_same_weights(model, reference, 1e-5);
}

TEST(RanksModels, AnOptimizerCannotPassOverATensorThatBackwardLeftOut) {
  DataParallel model(world(), Net());
  const at::Tensor temperature = on_device(at::ones({1})).requires_grad_();
  torch::optim::SGD optimizer({temperature}, 0.1);
  model.backward(mean_square(model(on_device(seeded({4, Net::kInputs}, 1))) * temperature), 4);
  EXPECT_TRUE(throws([&] { optimizer.step(); }, {"outside the model", "register it"}));

  // One that the program trains by a backward pass of its own has a gradient.
  temperature.square().sum().backward();
  optimizer.step();
  EXPECT_TRUE(close(temperature, at::full({1}, 0.8), 1e-6));
}

TEST(RanksModels, ACollectiveThatWouldDropAGradientIsRefused) {
  const DataParallel model(world(), Net());
  const at::Tensor outputs = model(on_device(seeded({4, Net::kInputs}, 1)));
  EXPECT_TRUE(throws([&] { std::ignore = world().all_gather(outputs); }, {"differentiable_all_gather", "detach()"}));
  EXPECT_TRUE(throws([&] { world().all_reduce(outputs); }, {"all_reduce", "detach()"}));
  EXPECT_EQ(world().all_gather(outputs.detach()).size(), world().size());
}

TEST(RanksModels, ACollectiveWithinBackwardNeedsHoldsCollectives) {
  const auto train = [](bool holds_collectives) {
    DataParallel model(world(), Net(), {.holds_collectives = holds_collectives});
    const at::Tensor outputs = model(on_device(seeded({4, Net::kInputs}, 1)));
    outputs.register_hook([](const at::Tensor& gradient) { world().all_reduce(gradient.clone()); });
    model.backward(mean_square(outputs), 4);
  };
  train(true);
  EXPECT_TRUE(throws([&] { train(false); }, {"within backward()", "holds_collectives"}));
}

TEST(RanksModels, Float16SumsStayInRangeWhateverTheWeights) {
  for (const Sharding sharding : {Sharding::Optimizer, Sharding::Gradients}) {
    for (const auto& [type, compression] :
         {std::pair(at::kHalf, Precision::Float32), std::pair(at::kFloat, Precision::Float16)}) {
      DataParallel model(world(), module_of({{"w", at::zeros({300}, type)}}),
                         {.compression = compression, .sharding = sharding});
      SGD optimizer(model, {.lr = 1});
      model.accumulate(model.parameters()[0].sum() * 8, 30'000);
      model.backward(model.parameters()[0].sum() * 4, on_device(at::full({}, 10'000)));
      optimizer.step();
      EXPECT_TRUE(close(model.parameters()[0], at::full({300}, -7, type), 0.02));
    }
  }
}

}  // namespace
}  // namespace lockstep::testing
