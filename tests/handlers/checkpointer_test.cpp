#include <lockstep/handlers/checkpointer.h>

#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <ranges>

#include <ATen/ops/dropout.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include <lockstep/core/file.h>
#include <lockstep/distributed/optim/adam.h>
#include <lockstep/engine/data/data_loader.h>
#include <lockstep/engine/supervised.h>
#include <lockstep/formats/checkpoint_format.h>
#include <lockstep/handlers/best_checkpoint.h>
#include <lockstep/handlers/metrics/accuracy.h>

#include "support/models.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
using Counts = std::vector<int64_t>;

/// An object of the user's, which also counts how often each epoch event fired.
struct Diary {
  std::string entries;
  at::Tensor ballast = at::zeros({1});

  [[nodiscard]] StateDict state_dict() const {
    StateDict state;
    state.set("entries", entries);
    state.set("ballast", ballast);
    return state;
  }
  void load_state_dict(const StateDict& state) { entries = state.get<std::string>("entries"); }
};

/// 3 epochs of 10 batches, with shuffling, prefetching and dropout. Each rank passes a folder of its own, as nodes
/// without a shared file system would.
struct Training {
  explicit Training(const CheckpointOptions& options, int64_t accumulation_steps = 1, int64_t batch_size = 4)
      : model((world().set_seed(0), world()), Net()),
        optimizer(model, {.lr = 0.01}),
        loader(world(), TensorDataset(seeded({40, Net::kInputs}, 1), seeded({40}, 2).gt(0).to(at::kLong)),
               {.global_batch_size = batch_size, .shuffle = true, .workers = 2}),
        trainer(supervised_trainer(
            model, optimizer, cross_entropy,
            {.accumulation_steps = accumulation_steps,
             .forward = [this](const at::Tensor& inputs) { return model(at::dropout(inputs, 0.3, true)); }})) {
    trainer.attach(Checkpointer(options));
    // All of this comes after the Checkpointer, and still belongs to the iteration's checkpoint.
    trainer.attach("accuracy", Accuracy());
    trainer.track("diary", diary);
    trainer.on(Event::Started, [] { at::rand({1}); });
    trainer.on(Event::IterationCompleted, [this] {
      optimizer.options().lr *= 0.99;
      diary.entries += detail::concat(world().all_reduce(trainer.batch().inputs.sum().item<double>()), ' ');
    });
    trainer.on(Event::EpochStarted, [this] { diary.entries += "start "; });
    trainer.on(Event::EpochCompleted,
               [this] { diary.entries += detail::concat(double(trainer.state().metrics.at("accuracy")), '\n'); });
  }

  const State& run(const RunOptions& options = {.max_epochs = 3}) { return trainer.run(loader, options); }

  /// Ends the run as a crash would, in the iteration after `iteration`.
  void run_until(int64_t iteration) {
    trainer.on(Event::IterationStarted.once(iteration + 1), [] { throw std::runtime_error("crash"); });
    EXPECT_TRUE(throws([&] { run(); }, {"crash"}));
  }

  DataParallel<Net> model;
  AdamW optimizer;
  DataLoader<Batch> loader;
  Diary diary;
  SupervisedEngine trainer;
};

/// The iterations of rank 0's checkpoints, oldest first.
Counts saved_iterations(const fs::path& own_folder) {
  Counts iterations;
  for (const auto& entry : detail::list_checkpoints(world().broadcast(own_folder.string()))) {
    iterations.insert(iterations.begin(),
                      *detail::parse_integer(detail::split(entry.path.filename().string(), '-').back()));
  }
  world().barrier();
  return iterations;
}

void expect_resumes_exactly(const fs::path& folder, int64_t from, int64_t accumulation_steps = 1) {
  const TemporaryFolder other;
  Training whole({.folder = other.path()}, accumulation_steps);
  whole.run();
  Training resumed({.folder = folder, .resume = true}, accumulation_steps);
  resumed.trainer.on(Event::Started, [&](const EngineBase& engine) { EXPECT_EQ(engine.state().iteration, from); });
  EXPECT_EQ(resumed.run().samples, 120);
  EXPECT_EQ(resumed.diary.entries, whole.diary.entries);
  expect_same_weights(resumed.model, whole.model, 0);
}

TEST(RanksCheckpoints, AResumedRunEqualsAnUninterruptedOne) {
  for (const int64_t stop : {14, 10}) {
    const TemporaryFolder folder;
    Training({.folder = folder.path(), .every_iterations = stop}).run_until(stop);
    EXPECT_EQ(fs::is_empty(folder.path()), world().rank() != 0);
    expect_resumes_exactly(folder.path(), stop);
  }
  const TemporaryFolder by_epoch;
  Training({.folder = by_epoch.path(), .every_epochs = 2}).run_until(25);
  expect_resumes_exactly(by_epoch.path(), 20);
  expect_resumes_exactly(by_epoch.path(), 30);

  const TemporaryFolder by_limit;
  Training({.folder = by_limit / "new"}).run({.max_iterations = 17});
  expect_resumes_exactly(by_limit / "new", 17);
  expect_resumes_exactly(by_limit / "absent", 0);
}

TEST(RanksCheckpoints, ARetryInTheSameProcessResumes) {
  const TemporaryFolder folder;
  Training whole({.folder = folder / "whole"});
  whole.run();
  Training retried({.folder = folder / "retried", .resume = true, .every_iterations = 4});
  retried.trainer.on(Event::IterationStarted.once(15), [first = true]() mutable {
    if (std::exchange(first, false)) throw std::runtime_error("hiccup");
  });
  EXPECT_TRUE(throws([&] { retried.run(); }, {"hiccup"}));
  retried.run();
  expect_same_weights(retried.model, whole.model, 0);
}

TEST(RanksCheckpoints, WaitForTheOptimizersStep) {
  const TemporaryFolder folder;
  Training({.folder = folder.path(), .every_iterations = 7, .keep_last = 9}, 3).run_until(18);
  EXPECT_EQ(saved_iterations(folder.path()), (Counts{9, 16}));
  expect_resumes_exactly(folder.path(), 16, 3);
}

TEST(RanksCheckpoints, ASignalToOneRankSavesAndStopsAll) {
  for (const int signal : {SIGTERM, SIGINT, SIGUSR1}) {
    const TemporaryFolder folder;
    {
      Training training({.folder = folder.path()}, 2);
      if (world().rank() == world().size() - 1)
        training.trainer.on(Event::IterationStarted.once(13), [&] { EXPECT_EQ(raise(signal), 0); });
      EXPECT_THROW(training.run(), Stopped);
      struct sigaction action{};
      sigaction(signal, nullptr, &action);
      EXPECT_TRUE(action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN);
    }
    expect_resumes_exactly(folder.path(), 14, 2);
  }
}

TEST(RanksCheckpoints, ClockDrivenSavesFollowRankZero) {
  const TemporaryFolder folder;
  Training training({.folder = folder.path(), .every = std::chrono::minutes(8), .at_end = false, .keep_last = 9});
  training.trainer.set_clock([&] { return Seconds(training.trainer.state().iteration * 60 * (world().rank() + 1)); });
  training.run();
  EXPECT_EQ(saved_iterations(folder.path()), (Counts{8, 16, 24}));
}

TEST(RanksCheckpoints, KeepTheLastAndTheBestAcrossRestarts) {
  const TemporaryFolder folder;
  const std::vector<double> scores{0.3, 0.9, NAN, 0.1, 0.5, 0.5, 0.2, 0.1, 0.0, 0.1};
  for (const int64_t limit : {9, 21, 30}) {
    int64_t iteration = 0;
    const KeepBest best{2, [&] { return scores.at(iteration / 3 - 1); }, Event::IterationCompleted.every(3)};
    Training training({.folder = folder.path(), .resume = true, .keep_last = 2, .keep_best = best});
    training.trainer.on(Event::IterationCompleted, [&] { iteration = training.trainer.state().iteration; });
    training.run({.max_iterations = limit});
  }
  EXPECT_EQ(saved_iterations(folder.path()), (Counts{6, 15, 27, 30}));
}

TEST(RanksCheckpoints, AResumeWithoutThatScoreLeavesTheBest) {
  const TemporaryFolder folder;
  const auto run_to = [&](int64_t limit, std::optional<bool> lower_is_better) {
    Engine<int> engine(world(), [](int /*batch*/) {});
    CheckpointOptions options{.folder = folder.path(), .resume = true, .every_iterations = 1, .keep_last = 1};
    const auto score = [&] { return static_cast<double>(engine.state().iteration); };
    if (lower_is_better) options.keep_best = KeepBest{1, score, Event::IterationCompleted, *lower_is_better};
    engine.attach(Checkpointer(options));
    engine.run(std::views::iota(0, 9), {.max_iterations = limit});
    return saved_iterations(folder.path());
  };
  EXPECT_EQ(run_to(3, true), (Counts{1, 3}));
  EXPECT_EQ(run_to(5, std::nullopt), (Counts{1, 5}));
  EXPECT_EQ(run_to(7, false), (Counts{1, 7, 7}));
}

/// The calls by which this process has read from files.
int64_t count_reads() {
  std::ifstream file("/proc/self/io");
  std::string name;
  int64_t count = 0;
  while (file >> name >> count && name != "syscr:") {
  }
  return count;
}

TEST(Checkpoints, ASaveReadsNoMoreAsMoreAreKept) {
  const TemporaryFolder folder;
  Engine<int> engine([](int /*batch*/) {});
  engine.attach(Checkpointer({.folder = folder.path(), .every_iterations = 1, .keep_last = 100}));
  Counts reads;
  engine.on(Event::IterationStarted.every(10), [&] { reads.push_back(count_reads()); });
  engine.run(std::views::iota(0, 50));
  if (reads.back() == reads.front()) GTEST_SKIP() << "this kernel does not count reads";
  EXPECT_LT(reads[4] - reads[3], 1.5 * static_cast<double>(reads[1] - reads[0]));
  EXPECT_EQ(detail::list_checkpoints(folder.path()).size(), 50U);
}

TEST(RanksCheckpoints, TheBestIsFoundAndLoadedInEitherDirection) {
  const std::vector<double> scores{0.3, 0.9, 0.1, 0.1, 0.5};
  for (const bool lower_is_better : {false, true}) {
    const TemporaryFolder folder;
    std::vector<TensorMap> weights;
    const auto score = [&] { return scores.at(weights.size() - 1); };
    KeepBest best = KeepBest::by(lower_is_better ? minimize(score) : maximize(score), 2);
    best.when = Event::IterationCompleted;
    Training training({.folder = folder.path(), .keep_last = 1, .keep_best = best});
    EXPECT_TRUE(throws([&] { load_best_weights(training.model, folder.path()); }, {"has a score", "keep_best"}));
    training.trainer.on(Event::IterationCompleted, [&] {
      for (auto& [name, tensor] : weights.emplace_back(weights_of(training.model))) tensor = tensor.detach().clone();
    });
    training.run({.max_iterations = 5});
    EXPECT_EQ(saved_iterations(folder.path()), lower_is_better ? (Counts{3, 4, 5}) : (Counts{2, 5, 5}));

    const ScoredCheckpoint found = load_best_weights(training.model, folder.path());
    EXPECT_EQ(found.iteration, lower_is_better ? 3 : 2);
    EXPECT_EQ(found.score, lower_is_better ? 0.1 : 0.9);
    for (const auto& [name, tensor] : weights_of(training.model))
      EXPECT_TRUE(close(tensor, weights.at(found.iteration - 1).at(name))) << name;

    if (world().rank() != 0) continue;
    fs::resize_file(found.path / "model.safetensors", 100);
    EXPECT_EQ(best_checkpoint(folder.path()).value().iteration, lower_is_better ? 4 : 5);
  }
}

TEST(RanksCheckpoints, AFolderServesOneRunAtATime) {
  const TemporaryFolder folder;
  {
    Training first({.folder = folder.path()});
    first.run({.max_iterations = 1});
    EXPECT_TRUE(throws([&] { Training({.folder = folder.path(), .resume = true}).run(); }, {"another job is using"}));
  }
  EXPECT_TRUE(throws([&] { Training({.folder = folder.path()}).run(); }, {"holds checkpoints", "--resume"}));
  EXPECT_EQ(saved_iterations(folder.path()), (Counts{1}));
}

void on_newest(const fs::path& folder, const std::function<void(const fs::path&)>& change) {
  if (world().rank() == 0) change(detail::list_checkpoints(folder).front().path);
}

TEST(RanksCheckpoints, ADamagedOneIsKeptAndPassedOver) {
  const std::vector<std::function<void(const fs::path&)>> damages{
      [](const fs::path& path) { std::fstream(path / "model.safetensors").seekp(-5, std::ios::end) << "?"; },
      [](const fs::path& path) {
        const auto kind = world().size() == 1 ? detail::PartKind::Replicated : detail::PartKind::Sharded;
        fs::resize_file(detail::part_path(path, "optimizer", kind, last_rank()), 100);
      },
      [](const fs::path& path) { fs::remove(path / "diary.safetensors"); },
      [](const fs::path& path) { fs::resize_file(path / "manifest.json", 0); }};
  for (const auto& damage : damages) {
    const TemporaryFolder folder;
    Training({.folder = folder.path(), .every_iterations = 6}).run_until(13);
    on_newest(folder.path(), damage);
    expect_resumes_exactly(folder.path(), 6);
    Training({.folder = folder.path(), .resume = true, .keep_last = 1}).run();
    EXPECT_EQ(saved_iterations(folder.path()), (Counts{12, 30}));
    on_newest(folder.path(), damage);
    EXPECT_TRUE(
        throws([&] { Training({.folder = folder.path(), .resume = true}).run(); }, {"every checkpoint", "damaged"}));
  }
}

TEST(RanksCheckpoints, ANewerFormatIsRefusedAndNotPassedOver) {
  const TemporaryFolder folder;
  Training({.folder = folder.path(), .every_iterations = 1}).run({.max_iterations = 2});
  on_newest(folder.path(), [](const fs::path& path) {
    write_file(path / "manifest.json", detail::encode_manifest({.format = 7, .written_by = "3.0.0"}));
  });
  EXPECT_TRUE(
      throws([&] { Training({.folder = folder.path(), .resume = true}).run(); }, {"format 7", "3.0.0", "iteration-2"}));
}

TEST(RanksCheckpoints, AllThatDoesNotFitIsListed) {
  const TemporaryFolder folder;
  Training({.folder = folder.path()}).run({.max_iterations = 3});
  DataParallel model(world(), module_of({{"first", at::zeros({2})}, {"bias", at::zeros({Net::kHidden}, at::kDouble)}}));
  Diary notes;
  Engine<int> engine(world(), [](int /*batch*/) {});
  engine.track("model", model);
  engine.track("notes", notes);
  engine.attach(Checkpointer({.folder = folder.path(), .resume = true}));
  EXPECT_TRUE(
      throws([&] { engine.run(std::views::iota(0, 3)); },
             {"'first' is float32[7, 37], but should be float32[2]", "'bias' is float32[37], but should be float64[37]",
              "'second' is unexpected", "has no 'notes'", "holds 'optimizer'", "holds 'diary'"}));
  EXPECT_TRUE(throws([&] { engine.track("../model", model); }, {"'../model'"}));
  EXPECT_TRUE(throws([&] { engine.track("engine", model); }, {"already hold"}));
}

TEST(RanksCheckpoints, TheBatchSizeMayChangeOnlyBetweenEpochs) {
  const TemporaryFolder folder;
  Training({.folder = folder / "within", .every_iterations = 3}).run_until(3);
  EXPECT_TRUE(throws([&] { Training({.folder = folder / "within", .resume = true}, 1, 8).run(); },
                     {"batches of 4", "batches of 8", "skipped or repeated"}));
  Training({.folder = folder / "between", .every_iterations = 10}).run_until(10);
  Training larger({.folder = folder / "between", .resume = true}, 1, 8);
  EXPECT_EQ(larger.run().samples, 120);
  EXPECT_EQ(larger.trainer.state().iteration, 20);
}

TEST(RanksCheckpoints, ANewBatchSizeSetsTheEpochsLengthAlsoAfterASecondResume) {
  const TemporaryFolder folder;
  {
    Training first({.folder = folder.path(), .every_iterations = 10});
    first.trainer.on(Event::EpochCompleted, [] { throw std::runtime_error("crash"); });
    EXPECT_TRUE(throws([&] { first.run(); }, {"crash"}));
  }
  Training({.folder = folder.path(), .resume = true, .every_epochs = 1}, 1, 8).run_until(10);
  Training last({.folder = folder.path(), .resume = true}, 1, 8);
  EXPECT_EQ(last.run().samples, 120);
  EXPECT_EQ(last.trainer.state().iteration, 20);
}

TEST(RanksCheckpoints, AFailedWriteLeavesTheEarlierOnesAndTrainingGoesOn) {
  rlimit original{};
  getrlimit(RLIMIT_FSIZE, &original);
  const auto restore = c10::make_scope_exit([&] { setrlimit(RLIMIT_FSIZE, &original); });
  const rlimit small{.rlim_cur = 1U << 20U, .rlim_max = original.rlim_max};
  const TemporaryFolder folder;
  {
    Training training({.folder = folder.path(), .every_iterations = 10, .keep_last = 1});
    setrlimit(RLIMIT_FSIZE, &small);
    training.trainer.on(Event::IterationStarted.once(11), [&] { training.diary.ballast = at::zeros({1 << 20}); });
    EXPECT_TRUE(throws([&] { training.run(); }, {"last checkpoint, of iteration 30, could not be saved"}));
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), world().rank() == 0 ? 2 : 0);  // With the lock.
  expect_resumes_exactly(folder.path(), 10);
}

TEST(RanksCheckpoints, ThreeFailedWritesInARowEndTheRun) {
  rlimit original{};
  getrlimit(RLIMIT_FSIZE, &original);
  const auto restore = c10::make_scope_exit([&] { setrlimit(RLIMIT_FSIZE, &original); });
  const rlimit small{.rlim_cur = 1U << 20U, .rlim_max = original.rlim_max};
  const TemporaryFolder folder;
  Diary diary;
  Engine<int> engine(
      world(), [&](int iteration) { diary.ballast = at::zeros({iteration == 1 || iteration == 4 ? 1 : 1 << 19}); });
  engine.track("diary", diary);
  engine.attach(Checkpointer({.folder = folder.path(), .every_iterations = 1}));
  setrlimit(RLIMIT_FSIZE, &small);
  EXPECT_TRUE(throws([&] { engine.run(std::views::iota(1, 20)); }, {"of iteration 7", "nor could the 2 before it"}));
  EXPECT_EQ(saved_iterations(folder.path()), (Counts{1, 4}));
}

TEST(Checkpoints, AJobWhoseFolderIsTakenOverSavesNoMoreThere) {
  const TemporaryFolder folder;
  Engine<int> engine([&](int iteration) {
    if (iteration == 1) write_file(folder / ".lock", "other\n7\tnode9\tboot\n");
  });
  engine.attach(Checkpointer({.folder = folder.path(), .every_iterations = 1}));
  EXPECT_TRUE(throws([&] { engine.run(std::views::iota(1, 20)); }, {"of iteration 3"}));
  EXPECT_TRUE(detail::list_checkpoints(folder.path()).empty());
}

TEST(RanksCheckpoints, AProgramOfSeveralStagesResumesInTheRightOne) {
  const auto run_stages = [](Training& training) {
    for (const int64_t epochs : {1, 2, 3}) training.run({.max_epochs = epochs});
  };
  const TemporaryFolder folder;
  Training whole({.folder = folder / "whole"});
  run_stages(whole);
  EXPECT_TRUE(throws([&] { whole.run(); }, {"raise max_epochs"}));
  {
    Training first({.folder = folder / "parts", .every_iterations = 24});
    first.trainer.on(Event::IterationStarted.once(26), [] { throw std::runtime_error("crash"); });
    EXPECT_TRUE(throws([&] { run_stages(first); }, {"crash"}));
  }
  Training resumed({.folder = folder / "parts", .resume = true});
  run_stages(resumed);
  expect_same_weights(resumed.model, whole.model, 0);
}

TEST(RanksCheckpoints, DataThatDrawsFromTheGlobalGeneratorResumesExactly) {
  const auto last_batch = [](const fs::path& folder, int64_t limit) {
    world().set_seed(0);
    Engine<double, double> engine(world(), [](double batch) { return batch; });
    engine.attach(Checkpointer({.folder = folder, .resume = true}));
    return engine.run([] { return std::optional(at::rand({}).item<double>()); }, {.max_iterations = limit}).output;
  };
  const TemporaryFolder folder;
  last_batch(folder / "parts", 4);
  EXPECT_EQ(last_batch(folder / "parts", 7), last_batch(folder / "whole", 7));
}

TEST(RanksCheckpoints, ASignalAfterTheLastIterationIsNotSwallowed) {
  const TemporaryFolder folder;
  Training training({.folder = folder.path(), .at_end = false});
  training.trainer.on(Event::Completed, on_rank_zero, [] {
    for (int echo = 0; echo < 2; ++echo) EXPECT_EQ(raise(SIGINT), 0);
  });
  EXPECT_THROW(training.run(), Stopped);
  EXPECT_EQ(saved_iterations(folder.path()), (Counts{30}));
}

TEST(RanksCheckpoints, ASignalDuringAStartedHandlerIsCaught) {
  const TemporaryFolder folder;
  for (const int64_t iteration : {1, 2}) {
    Training training({.folder = folder.path(), .resume = true});
    training.trainer.on(Event::Started, on_rank_zero, [] { EXPECT_EQ(raise(SIGTERM), 0); });
    EXPECT_THROW(training.run(), Stopped);
    EXPECT_EQ(saved_iterations(folder.path()).size(), iteration);
  }
  // It cuts a validation short there too.
  {
    Training training({.folder = folder.path(), .resume = true});
    auto evaluator = supervised_evaluator(training.model);
    evaluator.on(Event::IterationStarted.once(1), on_rank_zero, [] { EXPECT_EQ(raise(SIGTERM), 0); });
    training.trainer.on(Event::Started, [&] { evaluator.run(training.loader); });
    EXPECT_THROW(training.run(), Stopped);
    EXPECT_LT(evaluator.state().iteration, 10);
  }
  expect_resumes_exactly(folder.path(), 2);
}

TEST(RanksCheckpoints, ASignalBeforeAnInterruptStopsTheContinuedRun) {
  const TemporaryFolder folder;
  Training training({.folder = folder.path()});
  training.trainer.on(Event::EpochCompleted.once(1), on_rank_zero, [&] {
    EXPECT_EQ(raise(SIGTERM), 0);
    training.trainer.interrupt();
  });
  training.run();
  EXPECT_THROW(training.run(), Stopped);
  EXPECT_EQ(saved_iterations(folder.path()), (Counts{11}));
}

TEST(RanksCheckpoints, ASignalInTheFirstIterationAfterAnInterruptIsCaught) {
  const TemporaryFolder folder;
  Training training({.folder = folder.path()});
  training.trainer.on(Event::IterationCompleted.once(3), [&] { training.trainer.interrupt(); });
  training.trainer.on(Event::IterationStarted.once(4), on_rank_zero, [] { EXPECT_EQ(raise(SIGTERM), 0); });
  training.run();
  EXPECT_THROW(training.run(), Stopped);
  EXPECT_EQ(saved_iterations(folder.path()), (Counts{4}));
}

TEST(Checkpoints, OneThatIsAttachedDuringARunSaysSo) {
  const TemporaryFolder folder;
  Engine<int> engine([](int /*batch*/) {});
  engine.on(Event::Started, [&] { engine.attach(Checkpointer({.folder = folder.path()})); });
  EXPECT_TRUE(throws([&] { engine.run(std::vector<int>(3)); }, {"attached before"}));
}

TEST(RanksCheckpoints, EachCheckpointerSavesAtASignal) {
  const TemporaryFolder folder;
  Training training({.folder = folder / "first"});
  training.trainer.attach(Checkpointer({.folder = folder / "second"}));
  training.trainer.on(Event::IterationStarted.once(4), on_rank_zero, [] { EXPECT_EQ(raise(SIGTERM), 0); });
  EXPECT_THROW(training.run(), Stopped);
  for (const char* name : {"first", "second"}) EXPECT_EQ(saved_iterations(folder / name), (Counts{4})) << name;
}

TEST(RanksCheckpoints, RequestsAtAnEpochsStartAndAtTheEndAreKept) {
  const TemporaryFolder folder;
  Training stopped({.folder = folder / "stopped", .at_end = false});
  stopped.trainer.on(Event::EpochStarted.once(2), on_rank_zero, [&] { stopped.trainer.request_save_and_exit(); });
  EXPECT_THROW(stopped.run(), Stopped);
  EXPECT_EQ(saved_iterations(folder / "stopped"), (Counts{11}));

  Training ended({.folder = folder / "ended", .at_end = false});
  ended.trainer.on(Event::Completed, on_rank_zero, [&] { ended.trainer.request_save(); });
  ended.run();
  EXPECT_EQ(saved_iterations(folder / "ended"), (Counts{30}));
}

TEST(RanksCheckpoints, ARunThatEndsWithinAStepSaysSoAndReleasesTheSignals) {
  const TemporaryFolder folder;
  Engine<int> engine(world(), [](int /*batch*/) {});
  engine.hooks().is_mid_step = [&] { return engine.state().iteration % 4 != 0; };
  engine.attach(Checkpointer({.folder = folder.path(), .every_iterations = 7}));
  EXPECT_TRUE(warns_once([&] { engine.run(std::vector<int>(10)); }, {"within an optimizer's step"}));
  EXPECT_EQ(saved_iterations(folder.path()), (Counts{8}));
  struct sigaction action{};
  sigaction(SIGTERM, nullptr, &action);
  EXPECT_TRUE(action.sa_handler == SIG_DFL);
}

TEST(RanksCheckpoints, AScoreDoesNotPassFromARefusedSaveToLaterWeights) {
  const TemporaryFolder folder;
  Training training(
      {.folder = folder.path(), .every_iterations = 12, .keep_best = KeepBest{.score = [] { return 1.0; }}});
  training.trainer.hooks().is_fit_to_save.emplace_back([&] { return training.trainer.state().iteration != 10; });
  training.run({.max_epochs = 2});
  EXPECT_EQ(load_best_weights(training.model, folder.path()).iteration, 20);
}

TEST(Checkpoints, LoadWeightsRefusesADamagedOne) {
  const TemporaryFolder folder;
  Training training({.folder = folder.path()});
  training.run({.max_iterations = 1});
  const fs::path checkpoint = detail::list_checkpoints(folder.path()).front().path;
  const Net net;
  load_weights(net, checkpoint);
  expect_same_weights(net, training.model, 0);
  std::string bytes = read_text(checkpoint / "model.safetensors");
  ++bytes.back();
  write_file(checkpoint / "model.safetensors", bytes);
  EXPECT_TRUE(throws([&] { load_weights(net, checkpoint); }, {"checksum"}));
}

TEST(RanksCheckpoints, WhatCannotBeSavedIsFoundBeforeTraining) {
  if (world().size() == 1) GTEST_SKIP() << "one rank cannot differ from itself";
  const TemporaryFolder folder;
  Training training({.folder = folder.path()});
  Diary private_notes;
  if (world().rank() == 0) training.trainer.track("notes", private_notes);
  EXPECT_TRUE(throws([&] { training.run(); }, {"rank 1 tracks", "notes"}));
}

}  // namespace
}  // namespace lockstep::testing
