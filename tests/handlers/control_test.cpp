#include <lockstep/handlers/control/control.h>

#include <cmath>
#include <ranges>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <lockstep/distributed/optim/sgd.h>
#include <lockstep/handlers/metrics/metrics.h>

#include "handlers/training.h"
#include "support/operator_calls.h"

namespace lockstep::testing {
namespace {

using ByEpoch = std::map<int64_t, double>;

ByEpoch numbers_of(const History::Series& series) {
  return {series.begin(), series.end()};
}

TEST(RanksControl, EarlyStoppingFollowsRankZeroAndStaysStoppedWhenResumed) {
  const TemporaryFolder folder;
  for (const int64_t expected_steps : {20, 0}) {
    SmallTraining training;
    training.keep_checkpoints(folder);
    const auto score = [&] {
      const int64_t epoch = training.trainer.state().epoch;
      return world().rank() > 0 ? -static_cast<double>(epoch) : std::vector<double>{NAN, 3, NAN, 3}.at(epoch - 1);
    };
    const auto& stopping = training.trainer.attach(EarlyStopping(minimize(score), {.patience = 2}));
    int64_t steps = 0;
    training.trainer.on(kOptimizerStepped, [&] { ++steps; });
    EXPECT_EQ(training.run(9).epoch, 4);
    EXPECT_EQ(steps, expected_steps);
    EXPECT_TRUE(stopping.has_stopped());
    EXPECT_EQ(stopping.best(), 3);
  }
}

TEST(EarlyStopping, ReadsAMetricAndCanBeReset) {
  Engine<int, int> engine([](int batch) { return batch; });
  engine.attach("mean", Average());
  auto& stopping = engine.attach(EarlyStopping(maximize(engine, "mean"), {.patience = 1}));
  EXPECT_EQ(engine.run(std::vector{1}, {.max_epochs = 9}).epoch, 2);
  stopping.reset();
  EXPECT_EQ(engine.run(std::vector{1}, {.max_epochs = 9}).epoch, 4);
  EXPECT_TRUE(throws([&] { minimize(engine, "loss").score(); }, {"'loss'", "only [mean]"}));
  EXPECT_TRUE(throws([&] { EarlyStopping(maximize(engine, "mean"), {.patience = 0}); }, {"patience"}));
}

TEST(RanksControl, ATimeLimitEndsTheRunAtAStepByRankZerosClock) {
  const TemporaryFolder folder;
  const auto iterations_under = [&](double limit, bool per_call) {
    SmallTraining training(2);
    training.keep_checkpoints(folder);
    Seconds now(1000);
    training.trainer.set_clock([&] { return now; });
    training.trainer.on(Event::IterationStarted, [&] { now += Seconds(1 + 10 * world().rank()); });
    training.trainer.attach(TimeLimit(Seconds(limit), {.per_call = per_call}));
    return training.run(9).iteration;
  };
  EXPECT_EQ(iterations_under(3, false), 4);  // Iteration 3 is within a step.
  EXPECT_EQ(iterations_under(3, false), 4);
  EXPECT_EQ(iterations_under(7, false), 7);
  EXPECT_EQ(iterations_under(3, true), 10);
}

TEST(TimeLimit, DoesNotCountAnInterruption) {
  Seconds now(0);
  Engine<int> engine([&](int /*batch*/) { now += Seconds(1); });
  engine.set_clock([&] { return now; });
  engine.attach(TimeLimit(Seconds(5)));
  engine.on(Event::IterationCompleted.once(2), [&] { engine.interrupt(); });
  const auto endless = std::views::iota(0);
  engine.run(endless);
  now += Seconds(100);
  EXPECT_EQ(engine.run(endless).iteration, 5);
}

TEST(History, KeepsEachMetricsValueForEachEpoch) {
  Engine<int, int64_t> trainer([](EngineBase& engine, int /*batch*/) { return engine.state().iteration; });
  Engine<int, int64_t> evaluator([&](int /*batch*/) { return -trainer.state().epoch; });
  History& history = trainer.attach(History());
  trainer.attach("mean", Average());
  evaluator.attach("mean", Average());
  history.watch(evaluator, "test");
  trainer.on(Event::Started | Event::EpochCompleted.every(2), [&] { evaluator.run(std::vector{0}); });
  trainer.run(std::vector{0, 0}, {.max_iterations = 5});
  EXPECT_EQ(numbers_of(history.at("mean")), (ByEpoch{{1, 1.5}, {2, 3.5}, {3, 5}}));
  EXPECT_EQ(numbers_of(history.at("test/mean")), (ByEpoch{{0, 0}, {2, -2}}));
  EXPECT_TRUE(throws([&] { std::ignore = history.at("loss"); }, {"'loss'", "mean, test/mean"}));

  trainer.run(std::vector{0, 0}, {.max_epochs = 1});
  EXPECT_EQ(numbers_of(history.at("mean")), (ByEpoch{{1, 1.5}}));
}

TEST(History, HasNoEntryForAnEpochThatNeverRan) {
  Engine<int> engine([](Engine<int>& self, int batch) { self.state().metrics["last"] = batch; });
  const History& history = engine.attach(History());
  engine.on(Event::EpochStarted.once(2), [&] { engine.terminate(); });
  engine.run(std::vector{1, 2}, {.max_epochs = 3});
  EXPECT_EQ(history.at("last").size(), 1U);
}

TEST(RanksControl, HandlersAndMetricsResumeExactly) {
  expect_exact_resume(
      [](SmallTraining& training) {
        auto& trainer = training.trainer;
        trainer.attach(History());
        trainer.attach(WeightAverage(training.model, {.decay = Schedule::linear(0.5, 0.9, 10)}));
        trainer.attach("recall", RecallScore());
        trainer.attach("all", Accuracy(), MetricUsage::running(Event::EpochCompleted));
        trainer.attach("recent", RunningAverage(Accuracy()), MetricUsage::running(Event::IterationCompleted.every(5)));
        trainer.attach("error", DerivedMetric([](double accuracy) { return 1 - accuracy; }, Accuracy()));
        trainer.attach("outputs", OutputStore(), [](const SupervisedOutput& output) { return output.predictions; });
        trainer.attach(EarlyStopping(maximize(trainer, "all"), {.patience = 5, .margin = 1}));
      },
      12);
}

TEST(History, ACheckpointAtAnEpochsEndHoldsThatEpoch) {
  const TemporaryFolder folder;
  for (const bool crashes : {true, false}) {
    Engine<int, int> engine([](int batch) { return batch; });
    engine.attach(Checkpointer({.folder = folder.path(), .resume = true, .every_epochs = 1}));
    const History& history = engine.attach(History());
    engine.attach("mean", Average());
    if (crashes) {
      engine.on(Event::EpochStarted.once(2), [] { throw std::runtime_error("crash"); });
      EXPECT_TRUE(throws([&] { engine.run(std::vector{7}, {.max_epochs = 2}); }, {"crash"}));
    } else {
      EXPECT_TRUE(engine.run(std::vector{8}, {.max_epochs = 2}).resumed);
      EXPECT_EQ(numbers_of(history.at("mean")), (ByEpoch{{1, 7}, {2, 8}}));
    }
  }
}

TEST(RanksControl, AnOutputStoreHasTheEpochInTheLoadersOrder) {
  const at::Tensor numbers = at::arange(7);
  Engine<Batch, at::Tensor> engine(world(), [](const Batch& batch) { return batch.inputs; });
  OutputStore& store = engine.attach("numbers", OutputStore());
  engine.on(Event::IterationCompleted, [&] { engine.output().fill_(-1); });
  engine.run(DataLoader(world(), TensorDataset(numbers.clone(), numbers), {.global_batch_size = 2}));
  EXPECT_TRUE(close(at::cat(store.gather()).cpu(), numbers));
  EXPECT_EQ(world().all_reduce(at::cat(store.local()).numel()), 7);

  OutputStore alone;
  alone.load_state_dict(store.state_dict());
  EXPECT_TRUE(close(at::cat(alone.local()).cpu(), numbers));
}

TEST(RanksControl, AnEvaluatorSeesTheAveragedWeightsAndTrainingDoesNot) {
  SmallTraining plain(2);
  plain.run(2);

  SmallTraining training(2);
  const at::Tensor& bias = training.model->bias;
  at::Tensor expected = bias.detach().clone();
  training.trainer.on(kOptimizerStepped, [&] { expected = expected.mul(0.75).add(bias.detach(), 0.25); });
  auto evaluator = supervised_evaluator(training.model);
  training.trainer.attach(WeightAverage(training.model, {.decay = 0.75})).use_in(evaluator);
  evaluator.on(Event::IterationCompleted, [&] {
    EXPECT_TRUE(close(bias, expected, 1e-6));
    if (training.trainer.state().epoch == 2) throw std::runtime_error("evaluated");
  });
  training.trainer.on(Event::EpochCompleted, [&] { evaluator.run(training.loader); });
  EXPECT_TRUE(throws([&] { training.run(2); }, {"evaluated"}));
  expect_same_weights(training.model, plain.model, 0);
}

TEST(RanksControl, AWeightAverageIsWideAndGivesAllRanksRankZerosBuffers) {
  const auto module = module_of({{"weight", at::ones({3}, at::kBFloat16)}});
  module->register_buffer("mean", at::zeros({1}));
  const DataParallel model(world(), module);
  const at::Tensor weight = model.parameters().front().detach();
  const at::Tensor mean = model.named_buffers().front().tensor;
  WeightAverage average(model, {.decay = 0.999, .buffers = true});
  weight.fill_(2);
  mean.fill_(world().rank() + 1);
  for (int update = 0; update < 99; ++update) average.update();  // Each is too small a change for bfloat16.
  EXPECT_EQ(waiting_operators([&] { average.update(); }), std::set<std::string>());
  {
    const auto swap = average.swap_in();
    EXPECT_NEAR(weight[0].item<double>(), 2 - std::pow(0.999, 100), 0.004);
    EXPECT_NEAR(mean.item<double>(), 1 - std::pow(0.999, 100), 1e-6);
    EXPECT_TRUE(throws([&] { average.update(); }, {"averaged weights are in the model"}));
  }
  EXPECT_EQ(weight[0].item<double>(), 2);
  EXPECT_EQ(mean.item<double>(), world().rank() + 1);
  EXPECT_TRUE(throws([&] { WeightAverage(model, {.decay = 2}); }, {"from 0 to 1"}));
}

TEST(RanksControl, AWeightAverageThatIsNewAtAResumeStartsFromTheLoadedWeights) {
  const TemporaryFolder folder;
  {
    SmallTraining first;
    first.keep_checkpoints(folder);
    first.run(1);
  }
  SmallTraining second;
  WeightAverage& average = second.trainer.attach(WeightAverage(second.model, {.decay = 1}));
  second.trainer.attach(Checkpointer({.folder = folder.path(), .resume = true, .strict = false}));
  at::Tensor loaded;
  second.trainer.on(Event::Started, [&] { loaded = second.model->first.detach().clone(); });
  second.run(2);
  const auto swap = average.swap_in();
  EXPECT_TRUE(close(second.model->first, loaded));
  EXPECT_FALSE(close(loaded, Net().first, 1e-3));
}

TEST(RanksControl, AScoreOfNanIsToldOf) {
  const auto nan = [] { return NAN; };
  SmallTraining stopping;
  stopping.trainer.attach(EarlyStopping(minimize(nan), {.patience = 5}));
  EXPECT_TRUE(warns_once([&] { stopping.run(1); }, {"EarlyStopping's score is NaN after iteration 5"}));
  const TemporaryFolder folder;
  SmallTraining keeping;
  keeping.trainer.attach(Checkpointer({.folder = folder.path(), .keep_best = KeepBest{1, nan}}));
  EXPECT_TRUE(warns_once([&] { keeping.run(1); }, {"keep_best's score is NaN after iteration 5"}));
}

TEST(RanksControl, TheRateFinderLeavesNoTraceIfAStepThrows) {
  SmallTraining plain;
  plain.run(1);
  SmallTraining training;
  SupervisedEngine sweeper = training.make_trainer();
  sweeper.on(Event::IterationStarted.once(4), [] { throw std::runtime_error("out of memory"); });
  EXPECT_TRUE(throws([&] { find_learning_rate(std::move(sweeper), training.loader); }, {"out of memory"}));
  training.run(1);
  expect_same_weights(training.model, plain.model, 0);
}

TEST(RanksControl, TheRateFinderLeavesNoTrace) {
  SmallTraining plain(2);
  plain.run(2);

  SmallTraining training(2);
  training.run(1);
  const RateSweep sweep =
      find_learning_rate(training.make_trainer(), training.loader, {.start = 1e-4, .end = 1e-1, .steps = 4});
  training.run(2);
  expect_same_weights(training.model, plain.model, 0);
  ASSERT_EQ(sweep.rates.size(), 4);
  EXPECT_NEAR(sweep.rates[1], 1e-3, 1e-15);
  EXPECT_NEAR(sweep.rates[3], 1e-1, 1e-15);
  EXPECT_EQ(sweep.losses.back(), world().broadcast(sweep.losses.back()));
}

TEST(RateFinder, StopsAtDivergenceAndSuggestsTheSteepestFall) {
  // Gradient descent on w² multiplies w by 1 - 2 * rate, so it diverges above a rate of 1.
  DataParallel model(world(), module_of({{"w", at::ones({1}, at::kDouble)}}));
  SGD optimizer(model);
  const auto make_engine = [&] {
    return Engine<int, at::Tensor>(world(), [&](int /*batch*/) {
      const at::Tensor loss = model.parameters().front().square().sum();
      model.backward(loss, 1);
      optimizer.step();
      return loss.detach();
    });
  };
  EXPECT_TRUE(throws([&] { find_learning_rate(make_engine(), std::vector{0}); }, {"set_optimizer"}));

  auto engine = make_engine();
  engine.set_optimizer(optimizer);
  engine.track("model", model);
  engine.track("optimizer", optimizer);
  const RateSweep sweep =
      find_learning_rate(std::move(engine), std::vector{0}, {.start = 0.001, .end = 10, .steps = 41, .smoothing = 0});
  double weight = 1;
  for (size_t step = 0; step < sweep.rates.size(); ++step) {
    EXPECT_NEAR(sweep.losses[step], weight * weight, 1e-12);
    weight *= 1 - 2 * sweep.rates[step];
  }
  EXPECT_TRUE(sweep.diverged);
  EXPECT_GT(sweep.rates.back(), 1);
  EXPECT_LT(sweep.rates.back(), 3);
  // The loss is about exp(-4 * rate / 0.26), which falls fastest where that exponent is -1.
  EXPECT_NEAR(sweep.suggestion(), 0.065, 0.015);
  EXPECT_EQ(model.parameters().front().item<double>(), 1);
  EXPECT_EQ(optimizer.learning_rate(0), SGDOptions().lr);
  EXPECT_TRUE(throws([] { std::ignore = RateSweep{{1, 2, 3}, {1, 2, 3}}.suggestion(); }, {"lower rate"}));
}

}  // namespace
}  // namespace lockstep::testing
