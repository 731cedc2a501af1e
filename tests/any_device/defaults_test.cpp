#include <ranges>

#include <lockstep/lockstep.h>

#include "support/models.h"

namespace lockstep::testing {
namespace {

/// A tensor on a GPU is read one iteration late.
int64_t lateness() {
  return world().device().is_cpu() ? 0 : 1;
}

/// Only rank 0 has the folder.
std::vector<std::string> checkpoints_in(const std::filesystem::path& folder) {
  std::vector<std::string> iterations;
  if (world().rank() == 0) {
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      const std::string name = entry.path().filename();
      if (name.starts_with("checkpoint-")) iterations.push_back(name.substr(name.rfind('-') + 1));
    }
  }
  std::ranges::sort(iterations);
  return detail::split(world().broadcast(detail::join(iterations, " ")), ' ');
}

TEST(RanksStopOnNan, OneRanksNanStopsAllAndNoCheckpointHoldsIt) {
  const TemporaryFolder folder;
  for (const double bad : {NAN, -INFINITY}) {
    const std::filesystem::path checkpoints = folder / detail::concat(bad);
    Engine<int, std::map<std::string, at::Tensor>> engine(world(), [&](int batch) {
      const bool diverges = batch == 4 && world().rank() == world().size() - 1;
      return std::map<std::string, at::Tensor>{{"count", on_device(at::ones({2}, at::kLong))},
                                               {"values", on_device(at::full({3}, diverges ? bad : 1.0))}};
    });
    const StopOnNan& stop = engine.attach(StopOnNan());
    engine.attach(Checkpointer({.folder = checkpoints, .every_iterations = 1}));
    EXPECT_EQ(engine.run(std::views::iota(1, 10)).iteration, 4 + lateness());
    EXPECT_EQ(stop.diverged_at(), 4);
    EXPECT_EQ(checkpoints_in(checkpoints), (std::vector<std::string>{"2", "3"}));
  }
}

TEST(RanksStopOnNan, SeesNumbersAndTheLastIteration) {
  Engine<int, std::pair<std::string, double>> numbers(world(),
                                                      [](int batch) { return std::pair("text", 1.0 / (3 - batch)); });
  const StopOnNan& on_numbers = numbers.attach(StopOnNan());
  EXPECT_EQ(numbers.run(std::views::iota(1, 10)).iteration, 3);
  EXPECT_EQ(on_numbers.diverged_at(), 3);

  Engine<int, at::Tensor> tensors(world(), [](int batch) { return on_device(at::ones({})).div(3 - batch); });
  const StopOnNan& on_tensors = tensors.attach(StopOnNan());
  tensors.run(std::views::iota(1, 4));
  EXPECT_EQ(on_tensors.diverged_at(), 3);
}

TEST(RanksDefaults, OneCallGivesTheUsualSetAndOnesOwnReplacesItsKind) {
  // The first and third batches have no target that counts, which is no divergence.
  const at::Tensor labels = at::zeros({8}, at::kLong);
  labels.view({2, 4}).narrow(1, 0, 2).fill_(kIgnoredTarget);
  const DataLoader loader(world(), TensorDataset(seeded({8, Net::kInputs}, 1), labels), {.global_batch_size = 2});
  for (const bool has_own : {false, true}) {
    const TemporaryFolder folder;
    const DataParallel model(world(), Net());
    SGD optimizer(model);
    auto trainer = supervised_trainer(model, optimizer, cross_entropy);
    trainer.attach("accuracy", Accuracy());
    int lines = 0;
    const detail::ProgressDisplay display{[] { return std::optional<int>(); },
                                          [&](std::string_view /*line*/) { ++lines; }};
    trainer.attach(ProgressBar({.detail_display = display}));
    if (has_own) trainer.attach(Checkpointer({.folder = folder / "own", .every_iterations = 5, .at_end = false}));
    trainer.attach(Scheduler(0.5, {.option = "momentum"}));
    const DefaultHandlers defaults = attach_defaults(
        trainer, {.folder = folder / "usual", .every_epochs = 2, .schedule = Schedule::linear(1.1, 0, 11)});
    trainer.on(Event::IterationStarted.once(11), [&] { EXPECT_NEAR(optimizer.learning_rate(0), 0.1, 1e-12); });

    EXPECT_EQ(trainer.run(loader, {.max_epochs = 3}).iteration, 12);
    EXPECT_EQ(defaults.stop_on_nan.diverged_at(), std::nullopt);
    EXPECT_EQ(defaults.history.at("accuracy").size(), 3U);
    EXPECT_GT(defaults.throughput.samples_per_second(), 0);
    EXPECT_EQ(lines, world().rank() == 0 ? 3 : 0);
    EXPECT_EQ(checkpoints_in(folder / (has_own ? "own" : "usual")),
              has_own ? (std::vector<std::string>{"10", "5"}) : (std::vector<std::string>{"12", "8"}));
    EXPECT_FALSE(has_own && exists(folder / "usual"));
  }
}

}  // namespace
}  // namespace lockstep::testing
