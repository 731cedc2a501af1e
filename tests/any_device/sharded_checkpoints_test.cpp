// Checkpoints whose parts are sharded, or each rank's own.

#include <lockstep/distributed/collectives/layout.h>
#include <lockstep/formats/checkpoint_parts.h>

#include "support/sharded.h"

/// Outside Lockstep's namespace, as a user's types are.
namespace user {

struct Replay {
  std::string seen;

  [[nodiscard]] lockstep::StateDict state_dict() const { return lockstep::StateDict({.metadata = {{"seen", seen}}}); }
  void load_state_dict(const lockstep::StateDict& state) { seen = state.get<std::string>("seen"); }
};

struct MergingReplay : Replay {
  void merge_state_dict(const lockstep::StateDict& state) { seen += '+' + state.get<std::string>("seen"); }
};

struct PlainOptimizer : lockstep::ShardedOptimizer<RmsProp> {
  using ShardedOptimizer::ShardedOptimizer;
};

/// Its own state is too large to be read at once from a checkpoint, and differs between ranks.
struct CountingOptimizer : PlainOptimizer {
  using PlainOptimizer::PlainOptimizer;

  at::Tensor steps = at::zeros({1 << 16});

  void step() override {
    PlainOptimizer::step();
    steps.add_(1 + lockstep::testing::world().rank());
  }

  [[nodiscard]] lockstep::StateDict state_dict() const override {
    lockstep::StateDict state = PlainOptimizer::state_dict();
    state.set("steps", steps);
    return state;
  }

  void load_state_dict(const lockstep::StateDict& state) override {
    lockstep::Safetensors rest = state.contents();
    steps = rest.tensors.extract("steps").mapped();
    PlainOptimizer::load_state_dict(lockstep::StateDict(rest));
  }
};

}  // namespace user

namespace lockstep::testing {
namespace {

/// Rank 0's if it `is_shared`. Otherwise each rank has its own, as nodes without a shared file system would.
struct JobFolder {
  explicit JobFolder(bool is_shared) : path(is_shared ? world().broadcast(own.path().string()) : own.path().string()) {}
  JobFolder(const JobFolder&) = delete;
  JobFolder& operator=(const JobFolder&) = delete;
  ~JobFolder() { world().barrier(); }

  TemporaryFolder own;
  std::filesystem::path path;
};

struct TowerRun {
  DataParallelOptions options;
  std::string kind = "adamw";
  at::ScalarType type = at::kFloat;
  World ranks = world();

  /// The weights and their averages after that iteration.
  TensorMap until(int64_t iteration, const CheckpointOptions& checkpoints, int64_t expected_start = 0) const {
    DataParallel model = sharded_tower(options, type, ranks);
    const auto optimizer = tower_optimizer(kind, model);
    auto trainer = supervised_trainer(model, *optimizer, [&](const Batch& batch) {
      return cross_entropy(model(batch.inputs).to(at::kFloat), batch.targets);
    });
    WeightAverage& average = trainer.attach(WeightAverage(model, {.decay = 0.5}));
    trainer.attach(Checkpointer(checkpoints));
    trainer.on(Event::Started, [&] { EXPECT_EQ(trainer.state().iteration, expected_start); });
    trainer.run(tower_batches(ranks), {.max_iterations = iteration});
    TensorMap traces = copies_of(weights_of(model));
    const auto swap = average.swap_in();
    for (const auto& [name, tensor] : copies_of(weights_of(model))) traces["average " + name] = tensor;
    return traces;
  }

  [[nodiscard]] TensorMap uninterrupted() const {
    const TemporaryFolder unused;
    return until(6, {.folder = unused.path(), .at_end = false});
  }
};

TEST(RanksShardedCheckpoints, ResumeToTheBitWithOrWithoutASharedFolder) {
  for (const DataParallelOptions& options : sharding_choices()) {
    for (const bool is_shared : {true, false}) {
      SCOPED_TRACE(name_of(options) + (is_shared ? ", shared" : ""));
      const TowerRun run{options, is_shared ? "adamw" : "muon", is_shared ? at::kFloat : at::kBFloat16};
      const JobFolder folder(is_shared);
      run.until(3, {.folder = folder.path, .every_iterations = 1});
      expect_same_tensors(run.until(6, {.folder = folder.path, .resume = true}, 3), run.uninterrupted(), 0);
    }
  }
}

TEST(RanksShardedCheckpoints, ResumeOnOtherRanksAndAnotherSharding) {
  const TensorMap expected = TowerRun().uninterrupted();
  const std::optional<World> fewer = world().subgroup(detail::all_ranks((world().size() + 1) / 2));
  for (const bool is_shared : {true, false}) {
    const JobFolder folder(is_shared);
    const CheckpointOptions checkpoints{.folder = folder.path, .resume = true, .in_background = is_shared};
    TowerRun{sharding_choices().back()}.until(2, checkpoints);
    if (fewer) TowerRun{.options = {.sharding = Sharding::Gradients}, .ranks = *fewer}.until(3, checkpoints, 2);
    world().barrier();
    TowerRun{{.sharding = Sharding::Parameters}}.until(4, checkpoints, 3);
    expect_same_tensors(TowerRun().until(6, checkpoints, 4), expected, 2e-5);
  }
}

TEST(RanksShardedCheckpoints, HaveNoWholeModelButLoadAsOne) {
  const JobFolder folder(true);
  const KeepBest best{.score = [] { return 1.0; }};
  TensorMap weights = TowerRun{{.sharding = Sharding::Parameters}}.until(4, {.folder = folder.path, .keep_best = best});
  std::erase_if(weights, [](const auto& entry) { return entry.first.starts_with("average"); });
  const DataParallel model = sharded_tower({.sharding = Sharding::Parameters});
  const std::filesystem::path checkpoint = load_best_weights(model, folder.path).path;
  expect_same_tensors(copies_of(weights_of(model)), weights, 0);
  EXPECT_EQ(exists(checkpoint / "model.safetensors"), world().size() == 1);
  const Tower whole;
  load_weights(whole, checkpoint);
  expect_same_tensors(weights_of(whole), weights, 0);
}

TEST(RanksShardedCheckpoints, TheBestWeightsAreThoseThatWereScored) {
  enum class Score : uint8_t { OfAverage, OfOwn, FunctionOfAverage, FunctionOfEither };
  for (const Score score : {Score::OfAverage, Score::OfOwn, Score::FunctionOfAverage, Score::FunctionOfEither}) {
    if (world().size() > 1 && score != Score::OfAverage) continue;  // The rest differ only in what rank 0 decides.
    const JobFolder folder(true);
    const DataParallel model =
        sharded_tower({.sharding = score == Score::OfAverage ? Sharding::Parameters : Sharding::Optimizer});
    AdamW optimizer(model, {.lr = 0.05});
    auto trainer = supervised_trainer(model, optimizer, cross_entropy);
    auto own = supervised_evaluator(model);
    auto averaged = supervised_evaluator(model);
    const auto loss_in = [](SupervisedEngine& evaluator) -> double {
      return evaluator.run(tower_batches()).metrics.at("loss");
    };
    own.attach("loss", Loss(cross_entropy));
    averaged.attach("loss", Loss(cross_entropy));
    trainer.attach(WeightAverage(model, {.decay = 0.8})).use_in(averaged);
    double latest = 0;
    trainer.on(Event::EpochCompleted, [&] {
      latest = loss_in(averaged);
      if (score != Score::FunctionOfAverage) loss_in(own);
    });
    const bool is_function = score == Score::FunctionOfAverage || score == Score::FunctionOfEither;
    const Objective objective =
        is_function ? minimize([&] { return latest; }) : minimize(score == Score::OfOwn ? own : averaged, "loss");
    trainer.attach(Checkpointer({.folder = folder.path, .keep_best = KeepBest::by(objective)}));
    trainer.run(tower_batches());

    if (score == Score::FunctionOfEither) {
      EXPECT_TRUE(throws([&] { load_best_weights(model, folder.path); }, {"third argument", "model, WeightAverage"}));
    }
    const double best =
        load_best_weights(model, folder.path, score == Score::FunctionOfEither ? "WeightAverage" : "").score;
    EXPECT_EQ(loss_in(own), best) << static_cast<int>(score);
  }
}

TEST(RanksShardedCheckpoints, ARanksDamagedShareIsPassedOver) {
  if (world().size() == 1) GTEST_SKIP();
  const TowerRun run{{.sharding = Sharding::Parameters}};
  const JobFolder folder(true);
  run.until(3, {.folder = folder.path, .every_iterations = 2});
  if (world().rank() == 0) {
    const auto newest = detail::list_checkpoints(folder.path).front().path;
    std::filesystem::resize_file(detail::part_path(newest, "model", detail::PartKind::Sharded, last_rank()), 20);
  }
  expect_same_tensors(run.until(6, {.folder = folder.path, .resume = true}, 2), run.uninterrupted(), 0);
}

TEST(RanksShardedCheckpoints, ASweepOfRatesPutsShardsBack) {
  DataParallel model = sharded_tower({.sharding = Sharding::Parameters});
  const auto optimizer = tower_optimizer("adamw", model);
  const auto make_trainer = [&] {
    return supervised_trainer(model, *optimizer, cross_entropy,
                              {.forward = [&](const at::Tensor& x) { return model(x); }});
  };
  make_trainer().run(tower_batches());
  const TensorMap weights = copies_of(weights_of(model));
  const StateDict state = optimizer->state_dict();
  EXPECT_EQ(find_learning_rate(make_trainer(), tower_batches(), {.end = 0.01, .steps = 4}).rates.size(), 4);
  expect_same_tensors(copies_of(weights_of(model)), weights, 0);
  expect_same_tensors(optimizer->state_dict().contents().tensors, state.contents().tensors, 0);
}

/// What each rank has seen after one more iteration, in which it sees its own number.
template <class Object>
std::string replay_after(const World& ranks, int64_t iteration, CheckpointOptions options,
                         Tracking tracking = per_rank) {
  Object replay;
  Engine<Batch> engine(ranks, [&](const Batch& /*batch*/) { replay.seen += std::to_string(ranks.rank()); });
  engine.track("replay", replay, tracking);
  options.resume = true;
  engine.attach(Checkpointer(options));
  engine.run(DataLoader(ranks, TensorDataset(at::zeros({60}), at::zeros({60})), {.global_batch_size = 6}),
             {.max_iterations = iteration});
  return replay.seen;
}

TEST(RanksShardedCheckpoints, EachRankKeepsItsOwnObjectAndInheritsThoseOfRanksThatAreGone) {
  const std::string own = std::to_string(world().rank());
  const std::optional<World> first = world().subgroup({0});
  for (const bool is_shared : {true, false}) {
    const JobFolder folder(is_shared);
    replay_after<user::Replay>(world(), 1, {folder.path});
    EXPECT_EQ(replay_after<user::Replay>(world(), 2, {folder.path}), own + own);
    std::string merged = "00";
    for (int rank = 1; rank < world().size(); ++rank) merged += detail::concat('+', rank, rank);
    if (first && world().size() > 1) {
      EXPECT_TRUE(
          throws([&] { replay_after<user::Replay>(*first, 3, {folder.path}); }, {"'replay'", "merge_state_dict"}));
    }
    if (first) {
      EXPECT_EQ(replay_after<user::MergingReplay>(*first, 3, {folder.path}), merged + '0');
    }
    world().barrier();
    EXPECT_EQ(replay_after<user::Replay>(world(), 4, {folder.path}), first ? merged + "00" : own);
    EXPECT_TRUE(
        throws([&] { replay_after<user::Replay>(world(), 5, {folder.path}, Tracking::Shared); }, {"saved per rank"}));
  }
}

TEST(RanksShardedCheckpoints, ASharedObjectThatDiffersGetsOneWarning) {
  if (world().size() == 1) GTEST_SKIP();
  const JobFolder folder(true);
  const auto save = [&] {
    replay_after<user::Replay>(world(), 3, {.folder = folder.path, .every_iterations = 1}, Tracking::Shared);
  };
  EXPECT_TRUE(warns_once(save, {"'replay'", "'seen'", "rank 1", "per_rank"}));
}

TEST(RanksShardedCheckpoints, EachRankGetsItsOwnOfASharedObjectThatDiffers) {
  if (world().size() == 1) GTEST_SKIP();
  const std::string own = std::to_string(world().rank());
  const std::optional<World> first = world().subgroup({0});
  for (const bool is_shared : {true, false}) {
    const JobFolder folder(is_shared);
    replay_after<user::Replay>(world(), 1, {folder.path}, Tracking::Shared);
    EXPECT_EQ(replay_after<user::Replay>(world(), 2, {folder.path}, Tracking::Shared), own + own);
    std::string merged = "00";
    for (int rank = 1; rank < world().size(); ++rank) merged += detail::concat('+', rank, rank);
    if (first) {
      EXPECT_TRUE(throws([&] { replay_after<user::Replay>(*first, 3, {folder.path}, Tracking::Shared); },
                         {"'replay'", "merge_state_dict"}));
      EXPECT_EQ(replay_after<user::MergingReplay>(*first, 3, {folder.path}, Tracking::Shared), merged + '0');
    }
    world().barrier();
    EXPECT_EQ(replay_after<user::Replay>(world(), 4, {folder.path}, Tracking::Shared),
              detail::concat(merged, '0', own));
    EXPECT_EQ(replay_after<user::Replay>(world(), 5, {folder.path}, per_rank), detail::concat(merged, '0', own, own));
  }
}

template <class Subclass>
TensorMap train_with_subclass(int64_t iteration, const std::filesystem::path& folder) {
  DataParallel model = sharded_tower({});
  Subclass optimizer(model, RmsProp{.lr = 0.001});
  auto trainer = supervised_trainer(
      model, optimizer, [&](const Batch& batch) { return cross_entropy(model(batch.inputs), batch.targets); });
  trainer.attach(Checkpointer({.folder = folder, .resume = true}));
  trainer.run(tower_batches(), {.max_iterations = iteration});
  if constexpr (requires { optimizer.steps; }) {
    EXPECT_TRUE(close(optimizer.steps, at::zeros({1 << 16}).add(iteration * (1 + world().rank()))));
  }
  if (world().rank() == 0) {
    EXPECT_EQ(detail::read_manifest(detail::list_checkpoints(folder).front().path).parts.at("optimizer").kind,
              world().size() == 1 ? detail::PartKind::Replicated : detail::PartKind::Sharded);
  }
  return copies_of(weights_of(model));
}

TEST(RanksShardedCheckpoints, ASubclassOfAnOptimizerSavesSharesAndWhatItAdds) {
  const JobFolder whole(true);
  const TensorMap expected = train_with_subclass<user::PlainOptimizer>(4, whole.path);
  for (const bool is_shared : {true, false}) {
    const JobFolder folder(is_shared);
    train_with_subclass<user::CountingOptimizer>(2, folder.path);
    expect_same_tensors(train_with_subclass<user::CountingOptimizer>(4, folder.path), expected, 0);
  }
}

}  // namespace
}  // namespace lockstep::testing
