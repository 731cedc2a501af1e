#include <lockstep/trackers/log_handlers.h>

#include <numeric>

#include <lockstep/core/log.h>
#include <lockstep/distributed/optim/sgd.h>
#include <lockstep/engine/supervised.h>
#include <lockstep/handlers/metrics/average.h>

#include "loggers/recorder.h"
#include "support/models.h"

namespace lockstep::testing {
namespace {

using Logged = std::map<std::string, Series>;

const std::vector<double> kBatches{0.5, 1.5};

Engine<double, double> echo() {
  return Engine<double, double>([](double batch) { return batch; });
}

/// Only its options matter.
struct TwoGroups final : Optimizer {
  void step() override {}
  void zero_grad() override {}
  [[nodiscard]] size_t group_count() const override { return 2; }
  [[nodiscard]] double option(size_t group, std::string_view name) const override {
    if (name != "lr" && name != "momentum") detail::fail_on_option(name, {"lr", "momentum"});
    return static_cast<double>(group) + (name == "lr" ? 0.25 : 0.75);
  }
  void set_option(size_t /*group*/, std::string_view /*name*/, double /*value*/) override {}
  [[nodiscard]] StateDict state_dict() const override { return {}; }
  void load_state_dict(const StateDict& /*state*/) override {}
};

TEST(LogHandlers, OutputsAndMetricsAreNamedUnderTheirTag) {
  const Recorded log;
  auto engine = echo();
  engine.on(Event::Started, [&] {
    engine.state().metrics = {
        {"top1", 7}, {"recall", seeded({2}, 1).fill_(3).to(at::kBFloat16)}, {"table", seeded({2, 2}, 1)}};
  });
  engine.on(Event::IterationCompleted, log_output(log.logger, {.tag = "train", .metrics = std::vector<std::string>()}));
  engine.on(Event::IterationCompleted.once(2),
            log_output(log.logger, {.tag = "named", .metrics = {{"top1", "absent"}}},
                       [](double output) { return std::map<std::string, double>{{"loss", 2 * output}}; }));
  engine.on(Event::EpochCompleted, log_output(log.logger, {.output = false, .step = epoch_of(engine)}));
  engine.run(kBatches);
  EXPECT_EQ(log.series(), (Logged{{"train/output", {{1, 0.5}, {2, 1.5}}},
                                  {"named/loss", {{2, 3}}},
                                  {"named/top1", {{2, 7}}},
                                  {"top1", {{1, 7}}},
                                  {"recall/0", {{1, 3}}},
                                  {"recall/1", {{1, 3}}}}));

  engine.on(Event::IterationCompleted, log_output(log.logger, {}, [](double /*output*/) { return seeded({2}, 1); }));
  EXPECT_TRUE(throws([&] { engine.run(kBatches); }, {"transform must give a number"}));
}

TEST(LogHandlers, AnOptimizerGivesOneValueForEachGroup) {
  const Recorded log;
  const TwoGroups optimizer;
  auto engine = echo();
  engine.on(Event::Completed, log_optimizer(log.logger, optimizer));
  engine.on(Event::Completed, log_optimizer(log.logger, optimizer, {.tag = "gen", .option = "momentum"}));
  engine.run(kBatches);
  EXPECT_EQ(log.series(), (Logged{{"lr/group_0", {{2, 0.25}}},
                                  {"lr/group_1", {{2, 1.25}}},
                                  {"gen/momentum/group_0", {{2, 0.75}}},
                                  {"gen/momentum/group_1", {{2, 1.75}}}}));
  EXPECT_TRUE(throws([&] { log_optimizer(log.logger, optimizer, {.option = "rate"}); }, {"no option 'rate'"}));
}

TEST(LogHandlers, OneCallSetsUpATrainerAndItsEvaluators) {
  const Recorded log;
  const TwoGroups optimizer;
  auto trainer = echo();
  auto evaluator = echo();
  auto tester = echo();
  for (auto* engine : {&trainer, &evaluator, &tester})
    engine->on(Event::Started, [](auto& running) { running.state().metrics["score"] = 9; });
  log_training(log.logger, trainer, evaluator,
               {.every = 3, .optimizers = {{"gen", optimizer}}, .evaluators = {{"test", tester}}});
  trainer.on(Event::EpochCompleted, [&] { evaluator.run(kBatches); });
  trainer.run(kBatches, {.max_epochs = 2});
  tester.run(kBatches);
  EXPECT_EQ(log.series(), (Logged{{"training/output", {{3, 0.5}}},
                                  {"training/score", {{0, 9}}},
                                  {"gen/lr/group_0", {{3, 0.25}}},
                                  {"gen/lr/group_1", {{3, 1.25}}},
                                  {"validation/score", {{2, 9}, {4, 9}}},
                                  {"test/score", {{4, 9}}}}));
}

TEST(LogHandlers, EachResultOfATrainersMetricIsLoggedOnceAtItsOwnIteration) {
  const Recorded log;
  auto trainer = echo();
  trainer.attach("before", Average());
  log_training(log.logger, trainer);
  trainer.attach("output", Average());
  trainer.attach("latest", Average(), MetricUsage::per_batch());
  trainer.run(kBatches, {.max_iterations = 5});
  const Series of_batches{{1, 0.5}, {2, 1.5}, {3, 0.5}, {4, 1.5}, {5, 0.5}};
  const Series of_epochs{{2, 1}, {4, 1}, {5, 0.5}};
  EXPECT_EQ(log.series(), (Logged{{"training/output", of_batches},
                                  {"training/latest", of_batches},
                                  {"training/before", of_epochs},
                                  {"training/output_epoch", of_epochs}}));
}

TEST(LogHandlers, TheLastEpochsMetricsAreLoggedAndARunThatGoesOnRepeatsNone) {
  const Recorded log;
  auto trainer = echo();
  log_training(log.logger, trainer, {.every = 100});
  trainer.attach("mean", Average());
  trainer.run(kBatches, {.max_epochs = 2});
  EXPECT_EQ(log.series(), (Logged{{"training/mean", {{2, 1}, {4, 1}}}}));

  const Recorded later_log;
  auto later = echo();
  log_training(later_log.logger, later, {.every = 100});
  later.attach("mean", Average());
  later.load_state_dict(trainer.state_dict());
  later.run(kBatches, {.max_epochs = 3});
  EXPECT_EQ(later_log.series(), (Logged{{"training/mean", {{6, 1}}}}));
}

TEST(LogHandlers, TheStatusTellsHowTheRunEnded) {
  const auto status_after = [](const std::function<void(EngineBase&)>& during, bool throws_later = false) {
    const TemporaryFolder folder;
    const auto recorder = std::make_shared<Recorder>();
    try {
      auto trainer = echo();
      trainer.attach(Logger(world(), {.folder = folder.path(), .own_trackers = {recorder}}));
      trainer.on(Event::IterationCompleted, during);
      trainer.run(kBatches);
      if (throws_later) throw Error("after training");
    } catch (const Error& error) {
      log::debug(error.what());
    }
    return recorder->status;
  };
  EXPECT_EQ(status_after([](auto&) {}), RunStatus::Finished);
  EXPECT_EQ(status_after([](auto& engine) { engine.terminate(); }), RunStatus::Finished);
  EXPECT_EQ(status_after([](auto& engine) { engine.interrupt(); }), RunStatus::Stopped);
  EXPECT_EQ(status_after([](auto&) { throw Stopped("by a signal"); }), RunStatus::Stopped);
  EXPECT_EQ(status_after([](auto&) { throw Error("in a handler"); }), RunStatus::Failed);
  EXPECT_EQ(status_after([](auto&) {}, true), RunStatus::Failed);
}

TEST(LogHandlers, ReductionsOfSixteenBitWeightsStayInRange) {
  const Recorded log;
  const DataParallel model(world(), module_of({{"w", seeded({4}, 1).fill_(60000).to(at::kHalf)}}));
  auto engine = echo();
  engine.on(Event::Completed, log_weights(log.logger, model));
  engine.run(kBatches);
  EXPECT_EQ(log.series(), (Logged{{"weights_norm/w", {{2, 120000}}}}));

  const TensorReduction same{"same", [](const at::Tensor& tensor) { return tensor; }};
  engine.on(Event::Completed, log_weights(log.logger, model, {.reduction = same}));
  EXPECT_TRUE(throws([&] { engine.run(kBatches); }, {"'same' must give one number", "'w'"}));
}

TEST(RanksLogger, RankZeroAloneLogsTheWholeGradient) {
  const Recorded log;
  const at::Tensor inputs = seeded({6, Net::kInputs}, 1);
  Net reference;
  mean_square(reference.forward(inputs)).backward();

  const DataParallel model(world(), std::make_shared<Net>());
  SGD optimizer(model, {.lr = 0.5});
  auto trainer =
      supervised_trainer(model, optimizer, [](const at::Tensor& out, const at::Tensor&) { return mean_square(out); });
  log_training(log.logger, trainer);
  const auto is_first = [](const std::string& name) { return name == "first"; };
  const TensorReduction largest{"max", [](const at::Tensor& tensor) { return tensor.max(); }};
  trainer.on(kOptimizerStepped, log_gradients(log.logger, model));
  trainer.on(kOptimizerStepped, log_gradients(log.logger, model, {.histograms = true, .filter = is_first}));
  trainer.on(Event::Completed,
             log_weights(log.logger, model, {.tag = "net", .reduction = largest, .filter = is_first}));
  trainer.run(std::vector<Batch>{{own_rows(inputs), own_rows(inputs)}});

  const Logged logged = log.series();
  if (world().rank() != 0) {
    EXPECT_TRUE(logged.empty() && std::filesystem::is_empty(log.folder.path()));
    return;
  }
  const at::Tensor gradient = reference.first.grad();
  EXPECT_NEAR(logged.at("grads_norm/first").at(0).second, gradient.norm().item<double>(), 1e-6);
  EXPECT_NEAR(logged.at("net/weights_max/first").at(0).second, (reference.first - gradient / 2).max().item<double>(),
              1e-6);
  EXPECT_NEAR(logged.at("training/loss").at(0).second, mean_square(reference.forward(inputs)).item<double>(), 1e-6);
  EXPECT_EQ(logged.at("lr/group_0"), (Series{{1, 0.5}}));
  EXPECT_FALSE(logged.contains("grads_norm/head_b") || logged.contains("net/weights_max/bias"));
  const HistogramPoint& histogram = log.recorder->histograms.at("grads/first");
  EXPECT_EQ(std::accumulate(histogram.counts.begin(), histogram.counts.end(), int64_t{0}), gradient.numel());
  EXPECT_NEAR(histogram.edges.back(), gradient.max().item<double>(), 1e-6);
}

}  // namespace
}  // namespace lockstep::testing
