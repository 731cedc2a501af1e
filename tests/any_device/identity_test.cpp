// What ranks and resumes compare, and what they must not take for a difference.

#include <random>

#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/rand.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>

#include <lockstep/distributed/parallel/model_identity.h>
#include <lockstep/distributed/sync_batch_norm.h>
#include <lockstep/lockstep.h>

#include "support/models.h"

namespace lockstep::testing {
namespace {

std::string digest_of(const at::Tensor& tensor) {
  return Digest().add(tensor).text();
}

TEST(Digest, SeesValuesAndNeitherLayoutNorTheLastBits) {
  const at::Tensor small = seeded({100, 30}, 1);
  const at::Tensor large = seeded({3, 400, 300}, 2);
  for (const at::Tensor& values : {small, large}) {
    const std::string usual = digest_of(values);
    EXPECT_EQ(digest_of(values.transpose(0, 1).contiguous().transpose(0, 1)), usual);
    EXPECT_EQ(digest_of(values.mul(3).div(3)), usual);
    EXPECT_FALSE(values.mul(3).div(3).equal(values));
    for (const at::Tensor& other : {values.mul(1.1), values.neg(), values.flip(0), values.flatten(), values.log()})
      EXPECT_NE(digest_of(other), usual);
  }
  const at::Tensor labels = at::arange(1 << 20);
  for (const int64_t place : {0, -1}) {
    const at::Tensor other = labels.clone();
    other[place].add_(1);
    EXPECT_NE(digest_of(other), digest_of(labels));
  }
  const at::Tensor endless = at::arange(7).expand({int64_t{1} << 50U, 7});
  EXPECT_NE(digest_of(endless), digest_of(endless.narrow(1, 0, 6)));
}

TEST(Digest, IsTheOneThatCheckpointsHold) {
  EXPECT_EQ(Digest().add("a text of some length").add(at::arange(1 << 20)).add(at::arange(9.0)).text(),
            "checksum b1284b63e39f");
}

TEST(Identity, NamesWhereLongListsPart) {
  std::vector<std::string> names(1000, "a class");
  Identity before;
  before.set_list("the classes", names);
  before.set("only here", "\t\n");
  names[500] = "another";
  Identity after;
  after.set_list("the classes", names);
  const auto changes = detail::list_changes(detail::decode_identity(detail::encode_identity(before)), after);
  ASSERT_EQ(changes.size(), 1U);
  EXPECT_EQ(changes[0].after, "[500 alike] another, a class, a class [497 more]");
}

TEST(Identity, HasTheProgramsFlagsButNoPathOrSecret) {
  int64_t heads = 4;
  int64_t threads = 1;
  std::optional<double> rate;
  std::string model;
  std::string folder;
  std::string key;
  std::filesystem::path data;
  bool resume = false;
  Flags flags;
  flags.add("--heads", heads, "");
  flags.add("--threads", threads, "");
  flags.add("--lr", rate, "");
  flags.add("--model", model, "");
  flags.add("--folder", folder, "");
  flags.add("--api-key", key, "");
  flags.add("--data", data, "");
  flags.add("--resume", resume, "");
  flags.may_differ("--threads");
  EXPECT_TRUE(throws([&] { flags.may_differ("--thread"); }, {"'--thread'"}));
  const std::array words{"program", "--lr=1e-3", "--model=wide", "--folder=/a/b", "--api-key=hush", "--data=here"};
  flags.parse(words.size(), words.data());
  EXPECT_EQ(detail::encode_identity(flags.detail_identity()()), "--heads\t4\n--lr\t0.001\n--model\t'wide'\n");
}

template <class Module>
std::string graph_of(Module module) {
  const Identity identity = detail::model_identity(detail::HeldModule<Module>(std::move(module)), "it");
  return detail::join(identity.parts().at("the graph of it").values);
}

TEST(Identity, AGraphIsTheSameFromEveryPyTorchAndWithAnyBatchNorm) {
  const auto exported = [](const std::string& release, const ExportedModelOptions& options = {}) {
    return graph_of(ExportedModel(std::filesystem::path(LOCKSTEP_FIXTURES) / "exported" / (release + ".pt2"), options));
  };
  EXPECT_TRUE(holds(exported("2.11"), {"ExportedModel(checksum"}));
  for (const char* release : {"2.12", "2.13", "2.14"}) EXPECT_EQ(exported(release), exported("2.11")) << release;
  EXPECT_EQ(exported("2.14", {.batch_norm = BatchNormMode::Synchronized, .rewrites = GraphRewrites::none()}),
            exported("2.14"));
  EXPECT_EQ(graph_of(torch::nn::Sequential(SyncBatchNorm1d(world(), 3))),
            graph_of(torch::nn::Sequential(torch::nn::BatchNorm1d(3))));
}

/// A dataset of a user's, which says nothing of itself.
struct Formula {
  std::function<at::Tensor(int64_t index, SampleRandom& random)> get;

  [[nodiscard]] static int64_t size() { return 1000; }
};

Formula counting_from(int64_t start) {
  return {[start](int64_t index, SampleRandom& random) { return at::full({2}, start + index).add(random.uniform()); }};
}

/// One that must not be read.
struct Described {
  std::string version;
  std::vector<std::string> names{"ant", "bee"};

  [[nodiscard]] static int64_t size() { return 1000; }
  [[nodiscard]] static at::Tensor get(int64_t /*index*/) {
    ADD_FAILURE() << "a sample was read";
    return {};
  }
  [[nodiscard]] std::string identity() const { return version; }
  [[nodiscard]] const std::vector<std::string>& classes() const { return names; }
};

TEST(RanksIdentity, OtherDataOfTheSameSizeIsRefused) {
  if (world().size() == 1) GTEST_SKIP() << "one rank cannot differ from itself";
  const int64_t odd = world().rank() == last_rank() ? 1 : 0;
  const auto refused = [&](const auto& dataset, const std::string& part = "the data", int workers = 0) {
    return throws([&] { DataLoader(world(), dataset, {.workers = workers}); },
                  {"the ranks differ in " + part, " on rank 0", detail::concat(" on rank ", last_rank())});
  };
  const TensorDataset rows(at::arange(20), at::arange(20));
  const TensorDataset other_labels(at::arange(20), at::arange(20).roll(odd));
  EXPECT_TRUE(refused(other_labels));
  EXPECT_TRUE(refused(TensorDataset(on_device(seeded({20, 3}, odd)))));
  EXPECT_TRUE(refused(TokenWindows(at::arange(99).roll(odd), 4)));
  EXPECT_TRUE(refused(Subset(rows, {0, 1 + odd})));
  EXPECT_TRUE(refused(ConcatDataset(rows, other_labels)));
  EXPECT_TRUE(refused(MixedImages(rows, {.classes = 20, .probability = odd == 1 ? 0.5 : 1})));
  EXPECT_TRUE(refused(counting_from(odd)));
  EXPECT_TRUE(refused(Subset(counting_from(odd), {7, 8}), "the data", 2));
  EXPECT_TRUE(refused(Described{odd == 1 ? "May" : "June"}, "the data: June"));
  const Described renamed{"June", {odd == 1 ? "worker ant" : "ant", "bee"}};
  EXPECT_TRUE(refused(ConcatDataset(Subset(renamed, {1}), renamed), "the classes: 'ant', 'bee'"));
  EXPECT_EQ(DataLoader(world(), other_labels, {.compare_data = false}).size(), 20);
}

TEST(RanksIdentity, RandomDataRaisesNoAlarmAndTheGeneratorsStay) {
  const auto draws = [](const std::function<void()>& first) {
    world().set_seed(world().seed());
    first();
    return at::rand({3}).add(at::rand({3}, world().device()).cpu());
  };
  const auto make_loaders = [] {
    const auto own = std::make_shared<std::mt19937>(world().rank());
    const Formula global{
        [](int64_t, SampleRandom&) { return at::rand({2}).add(at::rand({2}, world().device()).cpu()); }};
    const Formula unseeded{[own](int64_t, SampleRandom&) { return at::full({2}, static_cast<int64_t>((*own)())); }};
    const Formula broken{
        [](int64_t, SampleRandom&) { return world().rank() == 0 ? at::arange(2) : throw Error("no"); }};
    const auto is_known = [](const Formula& formula) {
      return DataLoader(world(), formula, {}).detail_parts().parts().contains("the data");
    };
    EXPECT_TRUE(is_known(counting_from(0)));
    EXPECT_TRUE(is_known(global));
    EXPECT_FALSE(is_known(unseeded));
    EXPECT_EQ(is_known(broken), world().rank() == 0);
  };
  EXPECT_TRUE(close(draws(make_loaders), draws([] {})));

  Engine<Batch> engine(world(), [](const Batch& /*batch*/) {});
  const DataLoader each_ranks_own(World::alone(), counting_from(world().rank()), {});
  EXPECT_EQ(engine.run(each_ranks_own, {.max_iterations = 2}).iteration, 2);
}

/// A run of 4 iterations an epoch.
struct Variant {
  bool uses_tanh = false;
  double dropout = 0;
  SGDOptions optimizer{.lr = 0.5};
  TrainerOptions trainer;
  uint64_t data_seed = 1;
  std::vector<std::string> classes{"ant", "bee"};
  World ranks = world();

  struct Labelled : TensorDataset {
    std::vector<std::string> names;

    [[nodiscard]] const std::vector<std::string>& classes() const { return names; }
  };

  [[nodiscard]] DataLoader<Batch> batches() const {
    const TensorDataset rows(seeded({16, 3}, data_seed), at::arange(16).remainder(2));
    return {ranks, Labelled{rows, classes}, {.global_batch_size = 4}};
  }

  /// Returns the learning rate at the end.
  double run(int64_t iterations, const std::optional<CheckpointOptions>& checkpoints = {},
             const std::function<void(SupervisedEngine&)>& prepare = {}) const {
    torch::nn::Sequential layers(torch::nn::Linear(3, 2), torch::nn::Dropout(dropout));
    uses_tanh ? layers->push_back(torch::nn::Tanh()) : layers->push_back(torch::nn::ReLU());
    const DataParallel model(ranks, layers);
    SGD descent(model, optimizer);
    auto engine = supervised_trainer(model, descent, cross_entropy, trainer);
    engine.on(kOptimizerStepped, [&] { descent.options().lr /= 2; });
    if (checkpoints) engine.attach(Checkpointer(*checkpoints));
    if (prepare) prepare(engine);
    engine.run(batches(), {.max_iterations = iterations});
    return descent.learning_rate(0);
  }
};

TEST(RanksIdentity, OtherGraphsAndOptionsAreRefusedBeforeAnyStep) {
  if (world().size() == 1) GTEST_SKIP() << "one rank cannot differ from itself";
  const bool is_odd = world().rank() == last_rank();
  const TemporaryFolder folder;
  const auto refused = [&](const Variant& odd, const std::string& difference, int64_t iterations = 1) {
    const auto forbid = [](SupervisedEngine& engine) { engine.on(Event::Started, [] { ADD_FAILURE(); }); };
    return throws([&] { (is_odd ? odd : Variant()).run(is_odd ? iterations : 1, {{.folder = folder.path()}}, forbid); },
                  {"the ranks differ in " + difference, detail::concat(" on rank ", last_rank())});
  };
  EXPECT_TRUE(refused({.uses_tanh = true}, "the graph of the model: [3 alike] '2' is torch::nn::ReLU() on rank 0"));
  EXPECT_TRUE(refused({.dropout = 0.5}, "the dropout of the model"));
  EXPECT_TRUE(refused({.optimizer = {.lr = 0.25}}, "the lr of 'optimizer': 0.5 on rank 0"));
  EXPECT_TRUE(refused({.trainer = {.accumulation_steps = 2}}, "accumulation_steps: 1 on rank 0"));
  EXPECT_TRUE(refused({.trainer = {.max_grad_norm = 0.1}}, "max_grad_norm: none on rank 0"));
  EXPECT_TRUE(refused({.trainer = {.precision = Precision::BFloat16}}, "precision: fp32 on rank 0"));
  EXPECT_TRUE(refused({}, "max_iterations: 1 on rank 0", 2));
}

TEST(RanksIdentity, AResumeRefusesAnotherGraphOrOtherClasses) {
  const TemporaryFolder folder;
  const CheckpointOptions checkpoints{.folder = folder.path(), .resume = true};
  const auto with_tokenizer = [](const std::string& name) {
    return [name](SupervisedEngine& engine) { engine.identity().set("the tokenizer", name, IfChanged::Refuse); };
  };
  Variant().run(2, checkpoints, with_tokenizer("bytes"));
  EXPECT_TRUE(
      throws([&] { Variant{.uses_tanh = true}.run(3, checkpoints); },
             {"another job", "the graph of 'model'", "ReLU() in the saved run", "Tanh() in this one", "strict"}));
  const Variant renamed{.classes = {"bee", "worker ant\xff"}};
  EXPECT_TRUE(throws([&] { renamed.run(3, checkpoints); },
                     {"the classes: 'ant', 'bee' in the saved run, and 'bee', 'worker ant", "load_weights"}));
  EXPECT_TRUE(throws([&] { Variant().run(3, checkpoints, with_tokenizer("words")); }, {"the tokenizer: bytes"}));

  EXPECT_TRUE(warns_once([&] { renamed.run(3, {{.folder = folder.path(), .resume = true, .strict = false}}); },
                         {"the classes"}));
  EXPECT_EQ(warnings_of([&] { EXPECT_EQ(renamed.run(4, checkpoints), 0.5 / 16); }), "");
}

TEST(RanksIdentity, AResumeNamesAnyOtherChangeOnce) {
  const TemporaryFolder folder;
  const CheckpointOptions checkpoints{.folder = folder.path(), .resume = true};
  Variant variant;
  int64_t iterations = 1;
  variant.run(iterations, checkpoints);
  const auto resume = [&] {
    ++iterations;
    EXPECT_EQ(variant.run(iterations, checkpoints), std::ldexp(0.5, -static_cast<int>(iterations)));
  };
  variant.optimizer.lr = 0.1;
  EXPECT_TRUE(warns_once(resume, {"the lr of 'optimizer': 0.5 in the saved run, and 0.1 in this one", "with 0.25"}));
  variant.data_seed = 2;
  EXPECT_TRUE(warns_once(resume, {"the data: checksum"}));
  variant.trainer.max_grad_norm = 2;
  EXPECT_TRUE(warns_once(resume, {"max_grad_norm: none in the saved run, and 2"}));
  variant.dropout = 0.5;
  EXPECT_TRUE(warns_once(resume, {"the dropout of 'model'"}));
  if (const std::optional<World> first = world().subgroup({0})) {
    variant.ranks = *first;
    EXPECT_EQ(warnings_of(resume), "");
  }
}

TEST(RanksIdentity, EachStageOfAProgramMayHaveItsOwnData) {
  const TemporaryFolder folder;
  const auto run_stages = [&](const Variant& second, int64_t iterations) {
    Engine<Batch> engine(world(), [](const Batch& /*batch*/) {});
    engine.attach(Checkpointer({.folder = folder.path(), .resume = true}));
    engine.run(Variant().batches(), {.max_iterations = 4});
    EXPECT_EQ(engine.run(second.batches(), {.max_iterations = iterations}).iteration, iterations);
  };
  const Variant second{.data_seed = 2, .classes = {"cat", "dog"}};
  run_stages(second, 6);
  EXPECT_EQ(warnings_of([&] { run_stages(second, 7); }), "");
  EXPECT_TRUE(throws([&] { run_stages(Variant(), 8); }, {"'cat', 'dog' in the saved run"}));
}

}  // namespace
}  // namespace lockstep::testing
