// The optimizers of torch::optim, where a program uses them in other ways than one step after each backward pass.

#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adam.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/sgd.h>

#include <lockstep/lockstep.h>

#include "support/models.h"

namespace lockstep::testing {
namespace {

Batch regression() {
  return {seeded({12, Net::kInputs}, 1, at::kDouble), seeded({12, Net::kOutputs}, 2, at::kDouble)};
}

at::Tensor plain_evaluation(const Net& net, torch::optim::Optimizer& optimizer) {
  optimizer.zero_grad();
  const at::Tensor loss = at::mse_loss(net.forward(regression().inputs), regression().targets);
  loss.backward();
  return loss;
}

at::Tensor evaluation(DataParallel<Net>& model, torch::optim::Optimizer& optimizer) {
  optimizer.zero_grad();
  const at::Tensor rows = own_rows(regression().inputs);
  model.backward(at::mse_loss(model(rows), own_rows(regression().targets)), rows.size(0));
  return model.loss();
}

torch::optim::LBFGSOptions line_search() {
  return torch::optim::LBFGSOptions().max_iter(3).history_size(4).line_search_fn("strong_wolfe");
}

TEST(RanksTorchOptim, RefusesAnyOptionThatDiffersBetweenRanks) {
  if (world().size() == 1) GTEST_SKIP() << "one rank cannot differ from itself";
  for (const std::string option : {"lr", "beta1", "weight_decay"}) {
    DataParallel model(world(), Net(1, at::kDouble));
    torch::optim::Adam plain(model.parameters());
    TorchOptimizer optimizer(model, plain);
    if (world().rank() == 1) optimizer.set_option(0, option, 0.5);
    evaluation(model, plain);
    EXPECT_TRUE(throws([&] { optimizer.step(); }, {option + " 0.5", "on rank 1", "on every rank"}));
  }
}

TEST(RanksTorchOptim, TrainsInALoopOfOnesOwnWhileLockstepsOptimizerLives) {
  const Net reference(1, at::kDouble);
  DataParallel model(world(), Net(1, at::kDouble), kSmallBuckets);
  const AdamW earlier_phase(model);
  torch::optim::SGD plain_sgd(reference.parameters(), 0.3), sgd(model.parameters(), 0.3);
  torch::optim::LBFGS plain_lbfgs(reference.parameters(), line_search()), lbfgs(model.parameters(), line_search());
  for (int step = 0; step < 2; ++step) {
    plain_evaluation(reference, plain_sgd);
    plain_sgd.step();
    evaluation(model, sgd);
    sgd.step();
    plain_lbfgs.step([&] { return plain_evaluation(reference, plain_lbfgs); });
    lbfgs.step([&] { return evaluation(model, lbfgs); });
  }
  expect_same_weights(model, reference, 1e-9);
  expect_ranks_agree(model);
}

TEST(RanksTorchOptim, TrainsItsPartAfterOneOfLockstepsHasSteppedTheRest) {
  const Net reference(1, at::kDouble);
  DataParallel model(world(), Net(1, at::kDouble), kSmallBuckets);
  const std::vector<at::Tensor> all = model.parameters();
  const std::vector<at::Tensor> rest(all.begin() + 1, all.end());
  SGD stepping(model, {{.parameters = {all.front()}, .options = {.lr = 0.3}}});
  const SGD idle(model, {{.parameters = rest}});
  torch::optim::SGD plain(reference.parameters(), 0.3), sgd(rest, 0.3);
  for (int step = 0; step < 2; ++step) {
    plain_evaluation(reference, plain);
    plain.step();
    evaluation(model, sgd);
    stepping.step();
    stepping.zero_grad();
    sgd.step();
  }
  expect_same_weights(model, reference, 1e-9);
}

TEST(RanksTorchOptim, LibTorchsClippingClipsUnderLockstepsOptimizers) {
  for (const Sharding sharding : {Sharding::Optimizer, Sharding::Gradients, Sharding::Parameters}) {
    const Net reference(1, at::kDouble);
    torch::optim::SGD plain(reference.parameters(), 1);
    DataParallel model(world(), Net(1, at::kDouble), {.bucket_bytes = 512, .sharding = sharding});
    SGD optimizer(model, {.lr = 1});
    for (int step = 0; step < 2; ++step) {
      plain.zero_grad();
      mean_square(reference.forward(regression().inputs)).backward();
      const double norm = torch::nn::utils::clip_grad_norm_(reference.parameters(), 0.01);
      ASSERT_GT(norm, 0.02);
      plain.step();
      const at::Tensor rows = own_rows(regression().inputs);
      model.backward(mean_square(model(rows)), rows.size(0));
      EXPECT_NEAR(torch::nn::utils::clip_grad_norm_(model.parameters(), 0.01), norm, 1e-9);
      optimizer.step();
    }
    expect_same_weights(model, reference, 1e-9);
  }
}

TEST(RanksTorchOptim, LbfgsRunsInTheTrainerAndResumes) {
  const Net reference(1, at::kDouble);
  torch::optim::LBFGS plain(reference.parameters(), line_search());
  for (int step = 0; step < 3; ++step) plain.step([&] { return plain_evaluation(reference, plain); });

  const TemporaryFolder folder;
  const auto train = [&](const std::string& name, int64_t epochs) {
    DataParallel model(world(), Net(1, at::kDouble));
    torch::optim::LBFGS optimizer(model.parameters(), line_search());
    EXPECT_TRUE(throws([&] { TorchOptimizer(model, optimizer).step(); }, {"LBFGS", "a function"}));
    EXPECT_TRUE(
        throws([&] { supervised_trainer(model, optimizer, mean_squared_error, {.precision = Precision::Float16}); },
               {"LBFGS", "Float16"}));
    auto trainer = supervised_trainer(model, optimizer, mean_squared_error, {.accumulation_steps = 3});
    trainer.attach(Checkpointer({.folder = folder / name, .resume = true}));
    trainer.run(DataLoader(world(), TensorDataset(regression().inputs, regression().targets), {.global_batch_size = 5}),
                {.max_epochs = epochs});
    return model;
  };
  const DataParallel whole = train("whole", 3);
  expect_same_weights(whole, reference, 1e-9);
  train("parts", 2);
  expect_same_weights(train("parts", 3), whole, 0);
}

TEST(RanksTorchOptim, AGroupThatAHandlerAddedIsResumed) {
  const TemporaryFolder folder;
  const auto train = [&](const std::string& name, int64_t epochs, const at::Tensor& stranger = {}) {
    DataParallel model(world(), Net(1, at::kDouble));
    torch::optim::Adam optimizer(model->heads, 0.01);
    auto trainer = supervised_trainer(model, optimizer, mean_squared_error);
    trainer.attach(Scheduler(Schedule::linear(1, 0.5, 20), {.relative = true, .history = "lr"}));
    trainer.attach(Checkpointer({.folder = folder / name, .resume = true}));
    trainer.on(Event::EpochCompleted.once(1), [&] {
      optimizer.add_param_group({{model->second, stranger.defined() ? stranger : model->first},
                                 std::make_unique<torch::optim::AdamOptions>(0.003)});
    });
    trainer.run(DataLoader(world(), TensorDataset(regression().inputs, regression().targets), {.global_batch_size = 5}),
                {.max_epochs = epochs});
    return std::pair(model, trainer.state().parameter_history);
  };
  const auto [whole, rates] = train("whole", 3);
  EXPECT_FALSE(close(whole->first, Net(1, at::kDouble).first, 1e-3));
  train("parts", 2);
  const auto [resumed, resumed_rates] = train("parts", 3);
  expect_same_weights(resumed, whole, 0);
  EXPECT_EQ(resumed_rates, rates);
  EXPECT_TRUE(throws([&] { train("stranger", 2, at::ones({1}).requires_grad_()); }, {"not a parameter of its model"}));
}

}  // namespace
}  // namespace lockstep::testing
