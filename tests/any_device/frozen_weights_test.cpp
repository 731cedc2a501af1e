// Frozen weights that came from a file: shared in memory, and named by checkpoints.

#include <unistd.h>

#include <fstream>

#include <lockstep/distributed/collectives/layout.h>
#include <lockstep/formats/checkpoint_parts.h>
#include <lockstep/formats/weight_origin.h>

#include "support/sharded.h"

namespace lockstep::testing {
namespace {

/// A large matrix, which is tied, and a small one, both frozen. The head is trained, and tied too.
struct Backbone : torch::nn::Module {
  static constexpr int64_t kWidth = 4099;

  explicit Backbone(uint64_t seed = 1) {
    large = register_parameter("large", seeded({Net::kInputs, kWidth}, seed));
    small = register_parameter("small", seeded({5}, seed + 100));
    head = register_parameter("head", seeded({Net::kInputs, 3}, 200) / 3);
    register_parameter("large_again", large);
    register_parameter("head_again", head);
  }

  void freeze() const {
    large.requires_grad_(false);
    small.requires_grad_(false);
  }

  [[nodiscard]] at::Tensor forward(const at::Tensor& inputs) const {
    return (inputs.matmul(large).tanh().matmul(large.t()) / kWidth + small.mean()).matmul(head);
  }

  at::Tensor large, small, head;
};

using Tuned = DataParallel<Backbone>;

class RanksFrozenWeights : public ::testing::Test {
 protected:
  RanksFrozenWeights() { publish(file_, 2); }
  ~RanksFrozenWeights() override { world().barrier(); }

  static void on_one_rank(const std::function<void()>& change) {
    world().barrier();
    if (world().rank() == 0) change();
    world().barrier();
  }

  static void publish(const std::filesystem::path& path, uint64_t seed) {
    on_one_rank([&] { save_weights(Backbone(seed), path); });
  }

  /// It is frozen after loading. Without a file, it has the values that it was built with.
  static Tuned tuned(const std::filesystem::path& weights, Sharding sharding = Sharding::Optimizer,
                     const World& ranks = world()) {
    Backbone backbone;
    if (!weights.empty()) load_weights(backbone, weights);
    backbone.freeze();
    return {ranks, std::move(backbone), {.sharding = sharding}};
  }

  /// Trains until `iteration`, and returns the weights.
  static TensorMap train(
      const Tuned& model, int64_t iteration, CheckpointOptions checkpoints,
      const std::function<void(SupervisedEngine&)>& equip = [](SupervisedEngine& /*trainer*/) {}) {
    AdamW optimizer(model);
    auto trainer = supervised_trainer(model, optimizer, cross_entropy);
    trainer.attach(WeightAverage(model));
    equip(trainer);
    checkpoints.resume = true;
    trainer.attach(Checkpointer(checkpoints));
    trainer.run(tower_batches(model.world()), {.max_iterations = iteration});
    TensorMap weights = copies_of(weights_of(model));
    model.world().barrier();
    return weights;
  }

  /// The names of the tensors that a part of the newest checkpoint holds.
  static std::string held_by(const std::filesystem::path& folder, const std::string& part = "model") {
    const std::filesystem::path newest = detail::list_checkpoints(folder).at(0).path;
    std::vector<std::string> names;
    for (const auto& [name, tensor] : detail::open_part(newest, detail::read_manifest(newest), part).tensors)
      names.push_back(name);
    return detail::join(names);
  }

  /// The sum of a field of this process's mappings of the file, in KiB.
  [[nodiscard]] int64_t mapped(const std::string& field) const {
    std::ifstream mappings("/proc/self/smaps");
    int64_t sum = 0;
    bool is_of_file = false;
    for (std::string line; std::getline(mappings, line);) {
      if (line.find('-') < line.find(':')) is_of_file = line.ends_with(file_.string());
      if (is_of_file && line.starts_with(field + ':')) sum += std::stoll(line.substr(field.size() + 1));
    }
    return sum;
  }

  [[nodiscard]] bool has_file_open() const {
    return std::ranges::any_of(std::filesystem::directory_iterator("/proc/self/fd"), [&](const auto& entry) {
      std::error_code ignored;
      return read_symlink(entry.path(), ignored).string().starts_with(file_.string());
    });
  }

  static constexpr int64_t kLargeKib = Net::kInputs * Backbone::kWidth * 4 / 1024;
  TemporaryFolder own_;
  std::filesystem::path folder_ = world().broadcast(std::filesystem::canonical(own_.path()).string());
  std::filesystem::path file_ = folder_ / "weights.safetensors";
  std::filesystem::path run_ = folder_ / "run";
};

TEST_F(RanksFrozenWeights, HaveOneCopyThroughAllThatARunDoes) {
  if (!world().device().is_cpu()) GTEST_SKIP() << "a GPU has its own copy";
  for (const bool loads_first : {true, false}) {
    Tuned model = tuned(loads_first ? file_ : "");
    if (!loads_first) load_weights(model, file_);
    const void* const address = model->large.const_data_ptr();
    {
      AdamW optimizer(model);
      find_learning_rate(supervised_trainer(model, optimizer, cross_entropy), tower_batches(), {.steps = 3});
    }
    // The second run resumes.
    train(model, loads_first ? 4 : 8, {.folder = run_, .keep_best = KeepBest{.score = [] { return 1.0; }}});
    load_best_weights(model, run_);
    model.broadcast_weights();
    model.compare_replicas();
    EXPECT_EQ(model->large.const_data_ptr(), address);
    EXPECT_TRUE(close(model->large, Backbone(2).large));

    world().barrier();
    EXPECT_EQ(mapped("Anonymous"), 0);
    const int64_t total = world().all_reduce(mapped("Pss"));
    EXPECT_GE(total, kLargeKib - world().size());
    EXPECT_LE(total, kLargeKib + 2 * getpagesize() / 1024);
  }
  EXPECT_EQ(held_by(run_), "head");
  EXPECT_EQ(held_by(run_, "WeightAverage"), "average.head, updates");
}

TEST_F(RanksFrozenWeights, ResumeOnOtherRanksAndAnotherSharding) {
  const TensorMap expected = train(tuned(file_), 4, {.folder = folder_ / "whole"});
  const std::optional<World> fewer = world().subgroup(detail::all_ranks((world().size() + 1) / 2));
  for (const auto& [first, second] :
       {std::pair(Sharding::Parameters, Sharding::Optimizer), {Sharding::Optimizer, Sharding::Parameters}}) {
    const std::filesystem::path run = run_ / to_string(first);
    if (fewer) train(tuned(file_, first, *fewer), 2, {.folder = run});
    world().barrier();
    expect_same_tensors(train(tuned(file_, second), 3, {.folder = run}),
                        train(tuned(file_), 3, {.folder = run / "reference"}), 1e-5);
    // A program that loads no weights when it resumes gets them from the file.
    expect_same_tensors(train(tuned("", second), 4, {.folder = run}), expected, 1e-5);
    EXPECT_EQ(held_by(run), "head");
  }
}

TEST_F(RanksFrozenWeights, AreSavedUnlessTheyHaveTheBytesOfAFileThatStays) {
  const auto edit = [](const Tuned& model, SupervisedEngine& trainer) {
    trainer.on(Event::IterationCompleted.once(2), [&] { model->large.data().select(0, 6).narrow(0, 4098, 1).neg_(); });
  };
  for (const Sharding sharding : {Sharding::Optimizer, Sharding::Parameters}) {
    const std::filesystem::path run = run_ / to_string(sharding);
    const Tuned model = tuned(file_, sharding);
    const TensorMap edited = train(model, 2, {.folder = run, .every_iterations = 1}, std::bind_front(edit, model));
    EXPECT_EQ(held_by(run), "head, large");
    expect_same_tensors(train(tuned(file_, sharding), 2, {.folder = run}), edited, 0);
  }

  if (world().device().is_cpu()) {
    const Tuned model = tuned(file_);
    model->large.data_ptr<float>()[5000] = 7;
    train(model, 1, {.folder = folder_ / "raw"});
    EXPECT_EQ(held_by(folder_ / "raw"), "head, large");
    EXPECT_TRUE(close(load_safetensors(file_).tensors.at("large"), Backbone(2).large));
  }

  train(tuned(""), 1, {.folder = folder_ / "random"});
  EXPECT_EQ(held_by(folder_ / "random"), "head, large, small");
  const std::filesystem::path checkpoint = detail::list_checkpoints(folder_ / "random").at(0).path;
  for (const std::filesystem::path& source : {checkpoint, checkpoint / "model.safetensors"}) {
    const std::filesystem::path run = folder_ / "from" / source.filename();
    train(tuned(source), 1, {.folder = run});
    EXPECT_EQ(held_by(run), "head, large, small");
  }

  const Tuned model = tuned(file_);
  publish(folder_ / "later.safetensors", 3);
  train(model, 1, {.folder = folder_ / "later"}, [&](SupervisedEngine& trainer) {
    trainer.on(Event::IterationCompleted, [&] { load_weights(model, folder_ / "later.safetensors"); });
  });
  EXPECT_EQ(held_by(folder_ / "later"), "head, large, small");
}

TEST_F(RanksFrozenWeights, ChecksumsNoticeSwapsAndSigns) {
  for (const at::ScalarType type : {at::kBFloat16, at::kFloat, at::kDouble}) {
    const at::Tensor values = on_device(seeded({2, 1 << 16}, 1, type));
    const std::vector<int64_t> checksums = detail::block_checksums(values);
    EXPECT_EQ(detail::block_checksums(values.clone()), checksums);
    const at::Tensor swapped = values.clone();
    swapped[1].narrow(0, 6, 2).copy_(values[1].narrow(0, 6, 2).flip(0));
    for (const at::Tensor& other : {swapped, values.flip(0), values.neg()})
      EXPECT_NE(detail::block_checksums(other), checksums);
  }
}

TEST_F(RanksFrozenWeights, AreComparedWithTheirFileOnlyOnce) {
  if (world().size() == 1 && world().device().is_cpu()) GTEST_SKIP() << "they would be mapped";
  // Only reading the file could show this.
  const auto spoil = [&] {
    const auto time = last_write_time(file_);
    std::fstream(file_, std::ios::in | std::ios::out).seekp(50'000).write("????", 4);
    last_write_time(file_, time);
  };
  train(tuned(file_, Sharding::Parameters), 2, {.folder = run_, .every_iterations = 1},
        [&](SupervisedEngine& trainer) { trainer.on(Event::IterationStarted.once(2), [&] { on_one_rank(spoil); }); });
  EXPECT_EQ(held_by(run_), "head");
}

TEST_F(RanksFrozenWeights, SharesAreRecognisedWithoutAnyFile) {
  const TensorMap saved = train(tuned(file_), 2, {.folder = run_});
  on_one_rank([&] { remove(file_); });
  const auto built = [](uint64_t seed) {
    Backbone backbone(seed);
    backbone.freeze();
    return Tuned(world(), std::move(backbone), {.sharding = Sharding::Parameters});
  };
  EXPECT_TRUE(throws([&] { train(built(3), 2, {.folder = run_}); }, {"frozen 'large'", "is gone"}));
  expect_same_tensors(train(built(2), 2, {.folder = run_}), saved, 0);
}

TEST_F(RanksFrozenWeights, TheBestOnesComeBackAfterTrainingAlthoughTheirFileIsGone) {
  for (const Sharding sharding : {Sharding::Optimizer, Sharding::Parameters}) {
    const std::filesystem::path run = run_ / to_string(sharding);
    publish(file_, 2);
    const Tuned model(world(), Backbone(), {.sharding = sharding});
    load_weights(model, file_);
    model->freeze();
    double score = 0;
    const KeepBest first{.score = [&] { return --score; }, .when = Event::IterationCompleted};
    const TensorMap last =
        train(model, 3, {.folder = run, .every_iterations = 1, .keep_best = first}, [&](SupervisedEngine& trainer) {
          trainer.on(Event::IterationStarted.once(2), [&] {
            model->large.requires_grad_(true);
            publish(file_, 3);
          });
        });
    EXPECT_FALSE(last.at("large").cpu().equal(Backbone(2).large));
    EXPECT_EQ(load_best_weights(model, run, "model").iteration, 1);
    EXPECT_TRUE(copies_of(weights_of(model)).at("large").cpu().equal(Backbone(2).large));
    world().barrier();
  }
}

TEST_F(RanksFrozenWeights, AFileThatNothingNeedsIsClosed) {
  const Tuned trained(world(), Backbone());
  load_weights(trained, file_);
  train(trained, 1, {.folder = run_});
  EXPECT_FALSE(has_file_open());

  const Tuned frozen = tuned(file_);
  EXPECT_EQ(has_file_open(), world().device().is_cpu());
}

TEST_F(RanksFrozenWeights, AnAverageResumesWithOthersFrozen) {
  const auto run = [&](bool freezes, int64_t iteration, const std::filesystem::path& folder) {
    Backbone backbone;
    load_weights(backbone, file_);
    if (freezes) backbone.freeze();
    const Tuned model(world(), std::move(backbone));
    torch::optim::SGD optimizer({model->head}, 0.1);
    auto trainer = supervised_trainer(model, optimizer, cross_entropy);
    WeightAverage& average = trainer.attach(WeightAverage(model, {.decay = 0.5}));
    trainer.attach(Checkpointer({.folder = folder, .resume = true}));
    trainer.run(tower_batches(), {.max_iterations = iteration});
    const auto swap = average.swap_in();
    return copies_of(weights_of(model));
  };
  run(true, 1, run_);
  const std::string warnings = warnings_of([&] { run(false, 2, run_); });
  EXPECT_EQ(warnings.find("frozen parameters") != std::string::npos, world().rank() == 0) << warnings;
  // As in format 2, the saved average now has weights that this run leaves out.
  EXPECT_EQ(held_by(run_, "WeightAverage"), "average.head, average.large, average.small, updates");
  expect_same_tensors(run(true, 3, run_), run(true, 3, folder_ / "whole"), 1e-6);
}

TEST_F(RanksFrozenWeights, OthersAreRefusedAndLoseNothing) {
  const TensorMap saved = train(tuned(file_), 2, {.folder = run_});
  const std::filesystem::path checkpoint = detail::list_checkpoints(run_).at(0).path;
  const Backbone unwrapped;
  load_weights(unwrapped, checkpoint);
  expect_same_tensors(weights_of(unwrapped), saved, 0);

  publish(file_, 3);
  EXPECT_TRUE(throws([&] { train(tuned(file_), 3, {.folder = run_}); }, {"frozen 'large'", "other values", file_}));
  const Backbone untouched;
  EXPECT_TRUE(throws([&] { load_weights(untouched, checkpoint); }, {"frozen 'large'", file_, "no longer has"}));
  expect_same_weights(untouched, Backbone(), 0);
  load_weights(unwrapped, checkpoint);  // It has them.

  publish(folder_ / "moved.safetensors", 2);
  expect_same_tensors(train(tuned(folder_ / "moved.safetensors"), 2, {.folder = run_}), saved, 0);
  EXPECT_TRUE(close(train(tuned(file_), 2, {.folder = run_, .strict = false}).at("large"), Backbone(3).large));
}

TEST_F(RanksFrozenWeights, OutliveAFileThatIsReplaced) {
  const TensorMap expected = train(tuned(file_), 3, {.folder = folder_ / "whole"});
  train(tuned(file_), 2, {.folder = run_},
        [&](SupervisedEngine& trainer) { trainer.on(Event::IterationStarted.once(2), [&] { publish(file_, 3); }); });
  expect_same_tensors(train(tuned(file_), 3, {.folder = run_}), expected, 0);
}

TEST_F(RanksFrozenWeights, NothingIsComputedOrSavedFromAFileThatWasWrittenTo) {
  Tuned model = tuned(file_);
  const at::Tensor inputs = on_device(seeded({2, Net::kInputs}, 1));
  const at::Tensor loss = model(inputs).sum();
  on_one_rank([&] {
    std::fstream(file_, std::ios::in | std::ios::out).seekp(50'000).write("????", 4);
    last_write_time(file_, last_write_time(file_) + std::chrono::seconds(1));  // The clock may be coarse.
  });
  if (!world().device().is_cpu()) {
    train(model, 1, {.folder = run_});
    EXPECT_EQ(held_by(run_), "head, large, small");
    return;
  }
  const std::vector<std::string> message{file_, "was written to or touched"};
  EXPECT_TRUE(throws([&] { model.backward(loss, 2); }, message));
  EXPECT_TRUE(throws([&] { model(inputs); }, message));
  EXPECT_TRUE(throws([&] { save_weights(model, own_ / "out.safetensors"); }, message));
  EXPECT_FALSE(exists(own_ / "out.safetensors"));
}

TEST_F(RanksFrozenWeights, RanksWithOtherFilesGetRankZeros) {
  publish(folder_ / "other.safetensors", 3);
  const std::filesystem::path own = world().rank() == 0 ? file_ : folder_ / "other.safetensors";
  train(tuned(own), 1, {.folder = run_});
  expect_same_tensors(train(tuned(own), 2, {.folder = run_}), train(tuned(file_), 2, {.folder = folder_ / "whole"}), 0);
}

}  // namespace
}  // namespace lockstep::testing
