#include <ranges>

#include <ATen/ops/arange.h>
#include <ATen/ops/rand.h>

#include <lockstep/lockstep.h>

#include "support/testing.h"

namespace lockstep::testing {
namespace {

TEST(DeviceTimer, GivesMillisecondsAndRefusesMisuse) {
  Seconds now{5};
  DeviceTimer timer(at::kCPU, [&] { return now; });
  EXPECT_FALSE(timer.uses_device_events());
  EXPECT_TRUE(throws([&] { timer.stop(); }, {"without having been started"}));
  timer.start();
  EXPECT_TRUE(throws([&] { timer.start(); }, {"started twice"}));
  now += Seconds(0.25);
  EXPECT_DOUBLE_EQ(timer.stop(), 250);
  EXPECT_TRUE(throws([&] { timer.stop(); }, {"without having been started"}));
}

TEST(DeviceTimer, TheDeferredFormGivesEachIntervalOnce) {
  Seconds now{0};
  DeferredTimer timer(at::kCPU, [&] { return now += Seconds(1); });
  for (int i = 0; i < 2; ++i) {
    timer.start();
    now += Seconds(i);
    timer.stop();
  }
  timer.start();
  EXPECT_EQ(timer.take_finished(), (std::vector<double>{1000, 2000}));
  EXPECT_TRUE(timer.take_all().empty());
}

TEST(Timer, AddsUpTheTimeBetweenItsEvents) {
  Seconds now{0};
  Engine<int> engine([&](int /*batch*/) { now += Seconds(2); });
  engine.set_clock([&] { return now; });
  const Timer& whole = engine.attach(Timer());
  const Timer& steps = engine.attach(Timer({.start = Event::EpochStarted,
                                            .pause = Event::IterationCompleted,
                                            .resume = Event::IterationStarted,
                                            .step = Event::IterationCompleted}));
  engine.on(Event::IterationCompleted, [&] { now += Seconds(1); });
  engine.on(Event::EpochCompleted.once(1), [&] { EXPECT_EQ(whole.total(), Seconds(9)); });
  engine.run(std::views::iota(0, 3), {.max_epochs = 2});
  now += Seconds(100);
  EXPECT_EQ(whole.total(), Seconds(18));
  EXPECT_EQ(whole.average(), Seconds(18));
  EXPECT_EQ(steps.total(), Seconds(6));
  EXPECT_EQ(steps.average(), Seconds(2));
}

TEST(RanksDataflow, SeparatesWaitingFromUploadingAndNamesTheSlowestRank) {
  Seconds now{0};
  const int slow = world().size() - 1;
  int fetched = 0;
  // The slow rank waits 1, 2, ... 21 ms, and the others not at all. Each upload takes 4 ms.
  const auto source = [&] {
    if (world().rank() == slow) now += Seconds(0.001 * ++fetched);
    return std::optional(Batch{seeded({5, 10}, 1)});
  };
  DataflowBenchmark<Batch> benchmark(world(), {.iterations = 21},
                                     [&](Batch& /*batch*/, at::Device /*device*/) { now += Seconds(0.004); });
  benchmark.set_clock([&] { return now; });
  const DataflowReport& report = benchmark.run(source);

  EXPECT_EQ(report.iterations, 21);
  EXPECT_EQ(report.timer, "host");
  EXPECT_EQ(report.slowest_rank, slow);
  ASSERT_EQ(std::ssize(report.ranks), world().size());
  const DataflowFigures& figures = report.ranks[slow];
  EXPECT_NEAR(figures.wait.median, 11, 1e-9);
  EXPECT_NEAR(figures.wait.p95, 20, 1e-9);
  EXPECT_NEAR(figures.wait.max, 21, 1e-9);
  EXPECT_NEAR(figures.upload.max, 4, 1e-9);
  EXPECT_NEAR(figures.batches_per_second, 1000.0 / 15, 1e-6);
  EXPECT_NEAR(figures.bytes_per_second, 200 * 1000.0 / 15, 1e-6);
  EXPECT_NEAR(report.ranks[0].samples_per_second, 5 * 1000.0 / (slow == 0 ? 15 : 4), 1e-6);
  EXPECT_NEAR(report.overall.samples_per_second, world().size() * 5 * 1000.0 / 15, 1e-6);
  EXPECT_TRUE(
      holds(report.table(), {"11.000 / 20.000 / 21.000", "host clock", detail::concat("slowest rank is rank ", slow)}));
}

struct Noisy {
  [[nodiscard]] static int64_t size() { return 6; }
  [[nodiscard]] static at::Tensor get(int64_t index) { return at::rand({1}).add(index); }
};

TEST(RanksDataflow, RunsAnyCountAndLeavesTheTrainingAsItWas) {
  const DataLoader loader(world(), Noisy(), {.global_batch_size = 2, .shuffle = true});
  const auto train = [&](std::optional<int64_t> iterations) {
    world().set_seed(world().seed());
    std::vector<double> seen;
    Engine<Batch> trainer(world(), [&](const Batch& batch) { seen.push_back(batch.inputs.sum().item<double>()); });
    DataflowBenchmark benchmark(world(), {.iterations = iterations.value_or(1)});
    if (iterations) benchmark.attach_to(trainer, loader);
    trainer.run(loader, {.max_epochs = 2});
    EXPECT_EQ(benchmark.report().iterations, iterations.value_or(0));
    return seen;
  };
  const std::vector<double> expected = train(std::nullopt);
  for (const int64_t iterations : {1, 3, 10}) EXPECT_EQ(train(iterations), expected);
  EXPECT_TRUE(throws([&] { DataflowBenchmark(world(), {.iterations = 0}); }, {"1 to 10000000 iterations, not 0"}));
}

TEST(Autocast, NestsAndDoesNotKeepStaleWeights) {
  const at::Tensor weight = seeded({2, 2}, 1).requires_grad_();
  const auto product = [&] { return weight.mm(weight); };
  {
    const Autocast outer(at::kCPU, Precision::BFloat16);
    EXPECT_EQ(product().scalar_type(), at::kBFloat16);
    for (const Precision precision : {Precision::Float16, Precision::Float32}) {
      const Autocast inner(at::kCPU, precision);
      EXPECT_EQ(product().scalar_type(), scalar_type(precision));
    }
    EXPECT_EQ(product().scalar_type(), at::kBFloat16);
  }
  EXPECT_EQ(product().scalar_type(), at::kFloat);
  weight.detach().zero_();
  const Autocast again(at::kCPU, Precision::BFloat16);
  EXPECT_FALSE(product().any().item<bool>());
}

}  // namespace
}  // namespace lockstep::testing
