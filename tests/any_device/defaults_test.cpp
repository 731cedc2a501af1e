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

struct MaskedNet : Net {
  at::Tensor mask = register_buffer("mask", at::full({3, 3}, -INFINITY).triu(1));
  at::Tensor running_var = register_buffer("running_var", at::ones({3}));
};

/// `spoil` runs after the step of iteration 4, of 8 in epochs of 3.
void expect_divergence(bool has_defaults, Sharding sharding, const std::function<void(MaskedNet&)>& spoil,
                       const std::string& fragment) {
  const TemporaryFolder folder;
  const DataParallel model(world(), MaskedNet(), {.bucket_bytes = 512, .sharding = sharding});
  SGD optimizer(model);
  auto trainer = supervised_trainer(model, optimizer, cross_entropy);
  trainer.on(Event::IterationCompleted.once(4), [&] {
    const at::NoGradGuard no_grad;
    spoil(model.module());
  });
  if (has_defaults) {
    attach_defaults(trainer, {.folder = folder.path()});
  } else {
    trainer.attach(Checkpointer({.folder = folder.path(), .every_iterations = 1}));
  }
  const DataLoader loader(world(), TensorDataset(seeded({18, Net::kInputs}, 1), at::zeros({18}, at::kLong)),
                          {.global_batch_size = 6});
  try {
    trainer.run(loader, {.max_iterations = 8});
    ADD_FAILURE() << "the run returned as usual";
  } catch (const Diverged& error) {
    EXPECT_TRUE(holds(error.what(), {"has diverged", fragment}));
  }
  EXPECT_EQ(checkpoints_in(folder.path()),
            has_defaults ? std::vector<std::string>{"3"} : (std::vector<std::string>{"2", "3"}));
  if (world().rank() == 0) {
    EXPECT_TRUE(throws([&] { save_weights(model, folder / "weights"); }, {"was not written", "NaN or infinity"}));
    EXPECT_FALSE(exists(folder / "weights"));
  }
  world().barrier();
}

TEST(RanksDefaults, ARunThatDivergesThrowsAndKeepsItsGoodCheckpoints) {
  expect_divergence(true, Sharding::Optimizer, [](MaskedNet& net) { net.bias.fill_(NAN); }, "output of iteration 5");
}

TEST(RanksDefaults, NoSaveHoldsWeightsThatAreNotFinite) {
  // No output shows these, and only one rank has a share of that element.
  const auto spoil_unused_head = [](MaskedNet& net) { net.heads[2][-1][-1].fill_(-INFINITY); };
  expect_divergence(false, Sharding::Optimizer, spoil_unused_head, "'head_c' of 'model'");
  expect_divergence(false, Sharding::Parameters, spoil_unused_head, "'head_c' of 'model'");
  expect_divergence(false, Sharding::Optimizer, [](MaskedNet& net) { net.running_var.fill_(INFINITY); }, "running_var");
  expect_divergence(false, Sharding::Optimizer, [](MaskedNet& net) { net.mask.fill_(NAN); }, "'mask'");
}

TEST(RanksDefaults, MasksAndLargeWeightsAreSavedAndSpoiltOnesAreRefusedBeforeTraining) {
  const TemporaryFolder folder;
  const auto module = module_of({{"large", at::full({9}, 60000, at::kHalf)}});
  module->register_parameter("frozen_mask", at::full({2}, -INFINITY), /*requires_grad=*/false);
  module->register_buffer("mask", at::full({2}, -INFINITY));
  save_weights(module, folder / "weights");
  EXPECT_EQ(load_safetensors(folder / "weights").tensors.size(), 3U);

  module->register_buffer("placeholder", at::full({2}, NAN));
  DataParallel model(world(), module);
  const auto run_in = [&](const std::string& name) {
    Engine<int> engine(world(), [](int /*batch*/) {});
    engine.track("critic", model);
    engine.attach(Checkpointer({.folder = folder / name}));
    engine.run(std::vector{1});
  };
  run_in("sound");
  EXPECT_EQ(checkpoints_in(folder / "sound"), std::vector<std::string>{"1"});
  model.parameters().front().detach().fill_(NAN);
  EXPECT_TRUE(throws([&] { run_in("spoilt"); }, {"'large' of 'critic'", "before training"}));
}

}  // namespace
}  // namespace lockstep::testing
