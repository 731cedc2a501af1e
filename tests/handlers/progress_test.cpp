#include <ranges>

#include <ATen/ops/zeros.h>

#include <lockstep/engine/engine.h>
#include <lockstep/handlers/profiling/throughput.h>
#include <lockstep/handlers/progress_bar.h>

#include "support/testing.h"

namespace lockstep::testing {
namespace {

using Lines = std::vector<std::string>;

class FixedRate final : public Optimizer {
  void step() override {}
  void zero_grad() override {}
  [[nodiscard]] size_t group_count() const override { return 1; }
  [[nodiscard]] double option(size_t /*group*/, std::string_view /*name*/) const override { return 0.003; }
  void set_option(size_t /*group*/, std::string_view /*name*/, double /*value*/) override {}
  [[nodiscard]] StateDict state_dict() const override { return {}; }
  void load_state_dict(const StateDict& /*state*/) override {}
};

/// An engine on a clock of its own, on which a fetch of 8 samples takes 50 ms and a step 200 ms.
struct Watched {
  using Output = std::map<std::string, double>;

  explicit Watched(const std::optional<World>& ranks = {})
      : engine(ranks, [this](const at::Tensor& /*batch*/) {
          time += step_time;
          return Output{{"loss", 0.25}, {"norm", 2}};
        }) {
    engine.set_clock([this] { return time; });
  }

  void show(ProgressBarOptions options, std::optional<int> columns) {
    options.detail_display = {[columns] { return columns; },
                              [this](std::string_view line) { lines.emplace_back(line); },
                              [this](std::string_view line) { statuses.emplace_back(line); }};
    engine.attach(ProgressBar(std::move(options)));
  }

  void run(int batches, const RunOptions& options = {}) {
    engine.run(std::views::iota(0, batches) |
                   std::views::transform([this](int /*index*/) { return time += Seconds(0.05), at::zeros({8}); }),
               options);
  }

  Seconds time{0};
  Seconds step_time{0.2};
  Lines lines;
  Lines statuses;
  Engine<at::Tensor, Output> engine;
};

TEST(ProgressBar, ShowsPositionTimesValuesAndRates) {
  Watched timed;
  FixedRate optimizer;
  timed.engine.set_optimizer(optimizer);
  timed.engine.on(Event::Started, [&] { timed.engine.state().metrics["accuracy"] = 0.5; });
  timed.show({.values = Lines{"loss", "accuracy"}}, 200);
  timed.run(40, {.max_epochs = 2});
  EXPECT_EQ(timed.statuses.at(9),
            "Epoch 1/2 [######------------------]  10/40 25%  0:02<0:07  loss 0.25  accuracy 0.5  lr 0.003  32 "
            "samples/s  step 200ms  fetch 50ms");
  EXPECT_EQ(timed.statuses.back(), "");
  ASSERT_EQ(timed.lines.size(), 2U);
  EXPECT_TRUE(timed.lines[1].starts_with("Epoch 2/2  40/40 100%")) << timed.lines[1];
}

TEST(ProgressBar, FitsTheTerminalAndKeepsNamesAsText) {
  Watched timed;
  timed.show({.description = "a\033[2Jb\n", .persist = false}, 40);
  timed.run(3);
  EXPECT_TRUE(timed.statuses.front().starts_with("a\\x1b[2Jb\\x0a [")) << timed.statuses.front();
  EXPECT_EQ(timed.statuses.front().size(), 39U);
  EXPECT_TRUE(timed.lines.empty());
}

TEST(ProgressBar, FollowsFilteredEventsOrEpochs) {
  Watched tens;
  tens.show({.update = Event::IterationCompleted.every(10)}, 200);
  tens.run(100);
  ASSERT_EQ(tens.statuses.size(), 11U);
  for (int i = 1; i <= 10; ++i) EXPECT_TRUE(holds(tens.statuses[i - 1], {detail::concat(' ', i * 10, "/100 ")}));

  Watched epochs;
  epochs.show({.update = Event::EpochCompleted, .close = Event::Completed}, 200);
  epochs.run(4, {.max_epochs = 5});
  ASSERT_EQ(epochs.statuses.size(), 6U);
  EXPECT_TRUE(holds(epochs.statuses[1], {"]  2/5 40% "}));
  EXPECT_EQ(epochs.lines.size(), 1U);
}

TEST(ProgressBar, ItsClosingEventMustBeUnfilteredAndLater) {
  EXPECT_TRUE(throws([] { Watched().show({.close = Event::EpochCompleted.every(2)}, 80); }, {"must not be filtered"}));
  EXPECT_TRUE(throws([] { Watched().show({.update = Event::EpochCompleted}, 80); },
                     {"EpochCompleted does not follow EpochCompleted"}));
  EXPECT_TRUE(throws([] { Watched().show({.close = Event::IterationStarted}, 80); }, {"must come later"}));
}

TEST(ProgressBar, WritesAFileOnlyAFewLinesHoweverLongTheRun) {
  Watched timed;
  timed.show({}, std::nullopt);
  timed.run(20000, {.max_iterations = 10000});  // 42 minutes
  EXPECT_TRUE(timed.statuses.empty());
  EXPECT_GT(timed.lines.size(), 3U);
  EXPECT_LT(timed.lines.size(), 25U);
  EXPECT_TRUE(holds(timed.lines.back(), {"10000/10000 100%"}));
}

TEST(ProgressBar, WritesTheLastLineOnceAfterSlowSteps) {
  Watched slow;
  slow.step_time = Seconds(100);
  slow.show({}, std::nullopt);
  slow.run(2);
  ASSERT_EQ(slow.lines.size(), 2U);
  EXPECT_TRUE(holds(slow.lines.back(), {"2/2 100%"}));
}

TEST(RanksProgressBar, ShowsOnRankZeroTheSamplesOfAllRanks) {
  Watched timed(world());
  timed.show({}, std::nullopt);
  timed.run(4);
  ASSERT_EQ(timed.lines.size(), world().rank() == 0 ? 1U : 0U);
  for (const std::string& line : timed.lines)
    EXPECT_TRUE(holds(line, {detail::concat(' ', 32 * world().size(), " samples/s")}));
}

TEST(Throughput, LeavesOutTheWarmUpAndEpochHandlers) {
  // A run that ends within the warm-up counts it after all.
  for (const auto& [epochs, expected] : {std::pair(4, 32.0), std::pair(1, 0.8)}) {
    Watched timed;
    timed.step_time = Seconds(9.95);
    timed.engine.on(Event::IterationCompleted.once(10), [&] { timed.step_time = Seconds(0.2); });
    timed.engine.on(Event::EpochCompleted, [&] { timed.time += Seconds(100); });
    const Throughput& throughput = timed.engine.attach(Throughput());
    timed.run(7, {.max_epochs = epochs});
    EXPECT_NEAR(throughput.samples_per_second(), expected, 1e-9);
  }
}

}  // namespace
}  // namespace lockstep::testing
