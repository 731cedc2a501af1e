#include <lockstep/handlers/schedulers/schedulers.h>

#include <cmath>

#include <ATen/ops/zeros.h>
#include <torch/optim/sgd.h>

#include <lockstep/distributed/optim/sgd.h>
#include <lockstep/handlers/defaults.h>

#include "handlers/training.h"

namespace lockstep::testing {
namespace {

using Values = std::vector<double>;
using Table = std::vector<Values>;

const Schedule kCounting = [](int64_t step) { return static_cast<double>(step + 1) / 1024; };

/// One group's values at each optimizer step, in units of `kCounting`'s.
std::shared_ptr<Values> watch(SupervisedEngine& trainer, size_t group, const std::string& option = "lr") {
  auto seen = std::make_shared<Values>();
  trainer.on(kOptimizerStepped, [=](EngineBase& running) {
    seen->push_back(std::round(running.optimizer()->option(group, option) * 1024 * 1e6) / 1e6);
  });
  return seen;
}

TEST(Scheduler, LinearCyclicalHasOneHistoryEntryForEachStep) {
  SmallTraining training;
  const Schedule schedule = Schedule::linear_cyclical({.start = 1, .end = 0, .steps = 10});
  training.trainer.attach(Scheduler(schedule, {.history = "lr"}));
  const Table history = training.trainer.run(training.loader, {.max_iterations = 12}).parameter_history.at("lr");
  const Values expected{1, .8, .6, .4, .2, 0, .2, .4, .6, .8, 1, .8};
  ASSERT_EQ(history.size(), expected.size());
  for (size_t step = 0; step < expected.size(); ++step) {
    EXPECT_EQ(history[step], (Values{schedule.simulate(12)[step] / 2, schedule.simulate(12)[step]}));
    EXPECT_NEAR(history[step][1], expected[step], 1e-15);
  }
}

TEST(Scheduler, AStepIsAnOptimizerStepOrAnEpoch) {
  SmallTraining training(2);  // Steps of 2, 2 and 1 batches.
  Values at_start;
  training.trainer.on(Event::IterationStarted, [&] { at_start.push_back(training.optimizer.learning_rate(1) * 1024); });
  training.trainer.attach(Scheduler(kCounting));
  training.trainer.attach(
      Scheduler(kCounting, {.option = "weight_decay", .group = 1, .advance = Event::EpochCompleted}));
  const auto rates = watch(training.trainer, 1);
  const auto decays = watch(training.trainer, 1, "weight_decay");
  training.run(2);
  EXPECT_EQ(at_start, (Values{1, 1, 2, 2, 3, 4, 4, 5, 5, 6}));
  EXPECT_EQ(*rates, (Values{1, 2, 3, 4, 5, 6}));
  EXPECT_EQ(*decays, (Values{1, 1, 1, 2, 2, 2}));
  EXPECT_EQ(training.optimizer.options(0).weight_decay, AdamWOptions().weight_decay);

  rates->clear();
  training.run(3);  // It goes on.
  training.run(1);  // It starts afresh.
  EXPECT_EQ(*rates, (Values{7, 8, 9, 1, 2, 3}));
}

TEST(Scheduler, SetsTheOptionsOfTorchOptimizers) {
  SmallTraining training;
  const DataParallel model(world(), Net());
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  auto trainer = supervised_trainer(model, optimizer, cross_entropy);
  trainer.attach(Scheduler(kCounting, {.option = "momentum"}));
  trainer.attach(Scheduler(Schedule::exponential(1, 0.5), {.relative = true}));
  trainer.run(training.loader);
  const auto& options = static_cast<torch::optim::SGDOptions&>(optimizer.param_groups()[0].options());
  EXPECT_EQ(options.momentum(), kCounting(4));
  EXPECT_EQ(options.lr(), 0.1 / 16);
}

TEST(Scheduler, ARelativeOneCarriesOnAfterAPlateau) {
  SmallTraining training(5);
  training.optimizer.set_learning_rate(0, 1.0 / 1024);
  training.trainer.attach(Scheduler(Schedule(8.0).with_warm_up(2), {.relative = true}));
  const PlateauOptions options{.factor = 0.5, .patience = 1};
  const auto& plateau = training.trainer.attach(ReduceOnPlateau(minimize([] { return 1.0; }), options));
  const auto rates = watch(training.trainer, 0);
  training.run(6);
  EXPECT_EQ(*rates, (Values{0, 4, 8, 4, 4, 2}));
  EXPECT_EQ(plateau.simulate(8, {1, 1, NAN, 0.5, 1, 1}), (Values{8, 8, 4, 4, 4, 2}));
}

TEST(Scheduler, TwoRelativeOnesMultiplyAlsoAfterARateOfZero) {
  const std::array schedules{Schedule(8.0).with_warm_up(2), Schedule::multi_step(1, 0.5, {4})};
  for (const size_t first : {0, 1}) {
    SmallTraining training(5);
    training.optimizer.set_learning_rate(0, 1.0 / 1024);
    for (const size_t place : {first, 1 - first})
      training.trainer.attach(Scheduler(schedules[place], {.relative = true}));
    const auto rates = watch(training.trainer, 0);
    training.run(6);
    EXPECT_EQ(*rates, (Values{0, 4, 8, 8, 4, 4}));
  }
}

TEST(Scheduler, GroupsKeepTheirProportionsThroughZeroAndInANewRun) {
  SmallTraining training(5);
  training.trainer.attach(Scheduler(Schedule::piecewise_linear({{0, 0}, {2, 8.0 / 1024}, {3, 0}})));
  training.trainer.attach(Scheduler(kCounting, {.option = "weight_decay"}));
  training.optimizer.options(0).weight_decay = 0;
  const auto slow = watch(training.trainer, 0);
  const auto fast = watch(training.trainer, 1);
  const auto decays = watch(training.trainer, 0, "weight_decay");
  training.run(4);
  training.run(2);
  EXPECT_EQ(*fast, (Values{0, 4, 8, 0, 0, 4}));
  EXPECT_EQ(*slow, (Values{0, 2, 4, 0, 0, 2}));
  EXPECT_EQ(*decays, Values(6, 0));
}

TEST(Scheduler, APlateausReductionsCarryOnUntilANewRun) {
  SmallTraining training(5);
  training.trainer.attach(Scheduler(kCounting));
  training.trainer.attach(ReduceOnPlateau(minimize([] { return 1.0; }), {.factor = 0.5, .patience = 1}));
  const auto rates = watch(training.trainer, 1);
  training.run(6);
  training.run(2);
  EXPECT_EQ(*rates, (Values{1, 2, 3, 4.0 / 2, 5.0 / 2, 6.0 / 4, 1, 2}));
}

TEST(Scheduler, OnesOwnGoesTogetherWithThatOfTheDefaults) {
  const auto rates_with = [](const Schedule& schedule, SchedulerOptions options, bool has_other_optimizer = false) {
    const TemporaryFolder folder;
    SmallTraining other;
    SmallTraining training(5);
    if (has_other_optimizer) options.optimizer = &other.optimizer;
    training.trainer.attach(Scheduler(schedule, options));
    attach_defaults(training.trainer, {.folder = folder.path(), .every_epochs = 9, .schedule = kCounting});
    const std::array seen{watch(training.trainer, 0), watch(training.trainer, 1)};
    training.run(4);
    return Table{*seen[0], *seen[1]};
  };
  EXPECT_EQ(rates_with(Schedule(1.0).with_warm_up(2), {.relative = true}), (Table{{0, 0.5, 1.5, 2}, {0, 1, 3, 4}}));
  EXPECT_EQ(rates_with(7.0 / 1024, {.group = 1}), (Table{{1, 2, 3, 4}, {7, 7, 7, 7}}));
  EXPECT_EQ(rates_with(7.0, {}, /*has_other_optimizer=*/true), (Table{{0.5, 1, 1.5, 2}, {1, 2, 3, 4}}));
  EXPECT_TRUE(throws([&] { rates_with(7.0, {}); }, {"two Schedulers set 'lr'", "attach_defaults"}));
}

/// What release 0.1.0 saved of a Scheduler.
struct ReleasedScheduler {
  int64_t steps;
  bool is_applied;

  [[nodiscard]] StateDict state_dict() const {
    StateDict state;
    state.set("steps", steps);
    state.set("applied", is_applied);
    return state;
  }
  static void load_state_dict(const StateDict& /*state*/) {}
};

TEST(Scheduler, ACheckpointInWhichAllGroupsHadOneRateResumesToTheProgramsProportions) {
  for (const bool is_applied : {false, true}) {
    const TemporaryFolder folder;
    {
      SmallTraining old(5);
      ReleasedScheduler scheduler{2, is_applied};
      old.trainer.track("Scheduler", scheduler);
      for (const size_t group : {0, 1}) old.optimizer.set_learning_rate(group, kCounting(is_applied ? 2 : 1));
      old.keep_checkpoints(folder);
      old.run(2);
    }
    SmallTraining training(5);
    training.keep_checkpoints(folder);
    training.trainer.attach(Scheduler(kCounting));
    const std::array seen{watch(training.trainer, 0), watch(training.trainer, 1)};
    training.run(4);
    EXPECT_EQ((Table{*seen[0], *seen[1]}), (Table{{1.5, 2}, {3, 4}}));
  }
}

TEST(Scheduler, AnOptimizerThatIsNotTrackedResumesToTheSameRates) {
  const TemporaryFolder folder;
  Table history;
  for (const int64_t limit : {2, 4}) {
    SmallTraining owner;
    Engine<int> engine([](int /*batch*/) {});
    engine.attach(Checkpointer({.folder = folder.path(), .resume = true}));
    engine.attach(Scheduler(Schedule::linear(8, 0, 4), {.history = "lr", .optimizer = &owner.optimizer}));
    history = engine.run(std::vector<int>(9), {.max_iterations = limit}).parameter_history.at("lr");
  }
  EXPECT_EQ(history, (Table{{4, 8}, {3, 6}, {2, 4}, {1, 2}}));
}

TEST(Scheduler, RefusesWhatCannotWork) {
  SmallTraining training;
  auto& trainer = training.trainer;
  EXPECT_TRUE(throws([&] { trainer.attach(Scheduler(1.0, {.option = "momentum"})); }, {"'momentum'", "beta1"}));
  EXPECT_TRUE(throws([&] { trainer.attach(Scheduler(1.0, {.group = 2})); }, {"no group 2"}));
  EXPECT_TRUE(throws([&] { trainer.attach(Scheduler::per_group({1.0})); }, {"1 schedules", "2 groups"}));
  EXPECT_TRUE(throws([] { Schedule::cosine_cyclical({.start = 1, .steps = 1}); }, {"2 or more, not 1"}));
  EXPECT_TRUE(throws([] { Schedule::piecewise_linear({{5, 1}, {3, 0}}); }, {"3 follows 5"}));
  EXPECT_TRUE(throws([] { Schedule::warm_up_cosine(1, 10, 10); }, {"leaves none"}));
  EXPECT_TRUE(throws([] { Schedule::one_cycle({.peak = 1, .steps = 3}); }, {"no length"}));
  EXPECT_TRUE(throws([] { std::ignore = Schedule::exponential(1, 10)(400); }, {"step 400 is inf"}));

  Engine<int> own([](Engine<int>& engine, int batch) {
    if (batch == 2) engine.fire(kOptimizerStepped);
  });
  EXPECT_TRUE(throws([&] { own.attach(Scheduler(1.0)); }, {"no optimizer"}));
  own.attach(Scheduler(1.0, {.optimizer = &training.optimizer}));
  EXPECT_TRUE(throws([&] { own.run(std::vector{1, 2}); }, {"'advance' to kOptimizerStepped"}));
}

TEST(Schedule, FarStepsAreQuickAndEndsHold) {
  EXPECT_NEAR(Schedule::sawtooth({.start = 1, .end = 0, .steps = 4})(4'000'000'000'001), 0.75, 1e-15);
  EXPECT_EQ(Schedule::warm_up_cosine(1, 2, 10, 0.25)(11), 0.25);
  EXPECT_EQ(Schedule::one_cycle({.peak = 1, .steps = 10, .end = 0.125})(20), 0.125);
}

TEST(RanksSchedulers, ResumeExactlyAndFollowRankZerosScore) {
  expect_exact_resume(
      [](SmallTraining& training) {
        training.trainer.attach(Scheduler(Schedule::warm_up_cosine(1, 2, 9), {.relative = true, .history = "lr"}));
        training.trainer.attach(Scheduler(kCounting, {.option = "weight_decay", .advance = Event::EpochCompleted}));
        // The other ranks' scores keep improving. If they counted, the optimizer would refuse the ranks' rates.
        const auto score = [&] { return static_cast<double>(world().rank() * training.trainer.state().iteration); };
        training.trainer.attach(
            ReduceOnPlateau(maximize(score), {.patience = 2, .cooldown = 2, .when = Event::IterationCompleted}));
      },
      7, 2);
  expect_exact_resume(
      [](SmallTraining& training) {
        training.trainer.attach(Scheduler(Schedule::warm_up_cosine(0.03, 2, 20), {.history = "lr"}));
        training.trainer.attach(Scheduler(Schedule::linear(1, 0.5, 9), {.group = 0, .relative = true}));
        training.trainer.attach(ReduceOnPlateau(minimize([] { return 1.0; }),
                                                {.factor = 0.7, .patience = 2, .when = Event::IterationCompleted}));
      },
      7);
}

std::shared_ptr<torch::nn::Module> layered(const std::vector<std::string>& names) {
  std::vector<NamedTensor> parameters;
  parameters.reserve(names.size());
  for (const std::string& name : names) parameters.push_back({name, at::zeros({std::ssize(parameters) + 1})});
  return module_of(parameters);
}

/// Each parameter of `layered` is known by its size.
std::vector<std::vector<int64_t>> sizes_in(const std::vector<std::vector<at::Tensor>>& groups) {
  std::vector<std::vector<int64_t>> sizes;
  for (const auto& group : groups) {
    sizes.emplace_back();
    for (const at::Tensor& parameter : group) sizes.back().push_back(parameter.numel());
  }
  return sizes;
}

TEST(DiscriminativeRates, LayersCountFromTheTop) {
  using Sizes = std::vector<std::vector<int64_t>>;
  const DataParallel model(world(), layered({"embed", "layer_10_w", "layer_2_w", "layer_2_b", "layer_9_w", "head"}));
  EXPECT_EQ(sizes_in(layer_groups(model, R"(layer_(\d+)_)")), (Sizes{{1, 6}, {2}, {5}, {3, 4}}));
  EXPECT_EQ(sizes_in(layer_groups(model, "^([a-z]+)")), (Sizes{{}, {6}, {2, 3, 4, 5}, {1}}));
  EXPECT_TRUE(throws([&] { layer_groups(model, R"(block(\d))"); }, {"matches no parameter", "layer_2_b"}));
  EXPECT_TRUE(throws([&] { layer_groups(model, "layer"); }, {"one capture"}));
  EXPECT_TRUE(throws([&] { layer_groups(model, "(layer"); }, {"not a regular expression"}));
  EXPECT_TRUE(throws([&] { layer_groups(model, R"((\d))"); }, {"'layer_10_w' matches both"}));

  const at::Tensor tied = at::zeros({2});
  const DataParallel twice(world(), module_of({{"layer_1", tied}, {"layer_2", tied}}));
  EXPECT_TRUE(throws([&] { layer_groups(twice, R"((\d))"); }, {"'layer_1' and 'layer_2'", "two groups"}));
  EXPECT_EQ(sizes_in(layer_groups(twice, "(layer)")), (Sizes{{}, {2}}));
}

TEST(DiscriminativeRates, NeverCompound) {
  const DataParallel model(world(), layered({"layer_0", "layer_1", "head"}));
  SGD optimizer(model, layer_groups(model, R"(layer_(\d))", SGDOptions{.lr = 1}));
  const auto rates_under = [&](const Schedule& schedule, bool relative) {
    Engine<int> engine([](int /*batch*/) {});
    engine.set_optimizer(optimizer);
    engine.attach(Scheduler(schedule, {.relative = relative, .discriminative_factor = 2, .history = "lr"}));
    return engine.run(std::vector{1, 2, 3}).parameter_history.at("lr");
  };
  EXPECT_EQ(rates_under(1.0, true), Table(3, {1, 0.5, 0.25}));
  EXPECT_EQ(rates_under(Schedule::step(8, 0.5, 2), false), (Table{{8, 4, 2}, {8, 4, 2}, {4, 2, 1}}));
  for (int iteration = 0; iteration < 3; ++iteration) set_discriminative_rates(optimizer, 4);
  EXPECT_EQ((Values{optimizer.learning_rate(0), optimizer.learning_rate(1), optimizer.learning_rate(2)}),
            (Values{4, 1, 0.25}));
}

}  // namespace
}  // namespace lockstep::testing
