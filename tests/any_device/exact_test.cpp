// The suite Exact needs a job with --exact. It compares all ranks with a world of one, in the same processes.

#include <torch/optim/sgd.h>

#include <lockstep/core/generators.h>
#include <lockstep/distributed/parallel/fingerprint.h>
#include <lockstep/distributed/sync_batch_norm.h>

#include "any_device/packed_texts.h"
#include "support/sharded.h"

namespace lockstep::testing {
namespace {

class Exact : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!world().exact()) GTEST_SKIP();
  }

  static World lone() { return world().split(world().rank()); }
  static int64_t piece_size() { return world().exact().value_or(ExactMode()).piece_size; }
};

/// A Tower behind dropout and a batch norm.
struct NoisyTower : Tower {
  explicit NoisyTower(at::ScalarType type) : Tower(type) {}

  [[nodiscard]] at::Tensor forward(const at::Tensor& inputs) const {
    const bool learns = is_training() && inputs.size(0) > 1;
    const at::Tensor normal =
        at::batch_norm(inputs, {}, {}, mean, variance, learns, 0.1, 1e-5, /*cudnn_enabled=*/false);
    // The output reads a buffer, and the path depends on the piece.
    const int64_t skipped = inputs[0][0].item<double>() > 0 ? 2 : -1;
    return Tower::forward(at::dropout(normal + mean, 0.3, is_training()), skipped).to(at::kFloat);
  }

  at::Tensor mean = register_buffer("mean", at::zeros({Net::kInputs}));
  at::Tensor variance = register_buffer("variance", at::ones({Net::kInputs}));
};

/// Skips some samples, and draws from both kinds of generator.
struct NoisySamples {
  bool draws_globally;

  [[nodiscard]] static int64_t size() { return 41; }
  [[nodiscard]] Batch get(int64_t index, SampleRandom& random) const {
    if (index % 13 == 5) throw SkipSample("damaged");
    const at::Tensor inputs = seeded({Net::kInputs}, index) + random.uniform() / 10;
    return {draws_globally ? inputs + at::rand({Net::kInputs}) / 10 : inputs, at::full({}, index % Net::kInputs)};
  }
};

/// Its value depends on the order of its rows.
struct WeightedByPlace final : Metric {
  void accumulate(const at::Tensor& predictions, const at::Tensor& /*targets*/) override { take(predictions); }
  void take(const at::Tensor& predictions) {
    append("rows", predictions.select(1, 0));
    keep_moments("moments", predictions);
  }
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const override {
    return at::cat({totals.at("moments"), totals.at("rows").to(at::kDouble).cumsum(0).sum().unsqueeze(0)});
  }
};

struct Recipe {
  DataParallelOptions parallel;
  TrainerOptions training;
  DataLoaderOptions loading;
  at::ScalarType type = at::kFloat;
  std::string optimizer = "adamw";
  bool recomputes = false;
};

/// Those choices that must not show, for `ranks`.
void vary_layout(Recipe& recipe, SampleRandom& random, const World& ranks) {
  recipe.parallel.bucket_bytes = std::array{64, 512, 1 << 20}.at(random.below(3));
  recipe.parallel.overlap = random.below(4) > 0;
  recipe.parallel.overlap_parameters = random.below(2) == 0;
  recipe.parallel.sharding = recipe.optimizer == "torch" ? Sharding::Optimizer : kShardings.at(random.below(3));
  recipe.parallel.shard_within_node = random.below(2) == 0 && ranks.size() == world().size() && has_equal_nodes();
  recipe.recomputes = random.below(3) == 0;
}

Recipe draw_recipe(SampleRandom& random) {
  Recipe recipe;
  recipe.optimizer = std::array{"adamw", "sgd", "muon", "rule", "torch"}.at(random.below(5));
  recipe.type = std::array{at::kFloat, at::kFloat, at::kDouble, at::kBFloat16}.at(random.below(4));
  if (recipe.type == at::kFloat && world().device().is_cpu())
    recipe.training.precision =
        std::array{Precision::Float32, Precision::BFloat16, Precision::Float16}.at(random.below(3));
  if (random.below(4) == 0) recipe.parallel.compression = Precision::BFloat16;
  if (random.below(3) > 0) recipe.training.max_grad_norm = 0.1;
  recipe.training.scaler.initial_scale = 256;
  recipe.training.accumulation_steps = 1 + random.below(3);
  recipe.loading = {
      .global_batch_size = 7 + random.below(20), .shuffle = true, .workers = static_cast<int>(random.below(2))};
  if (recipe.loading.workers == 0)
    recipe.loading.on_device = [](const at::Tensor& inputs) { return inputs + at::rand_like(inputs) / 10; };
  if (random.below(2) == 0) {
    for (int64_t index = 0; index < NoisySamples::size(); ++index) recipe.loading.tokens.push_back(random.below(9));
  }
  return recipe;
}

/// Everything that a run gives, by name. With `checkpoints`, it resumes there.
TensorMap outcome_of(const Recipe& recipe, const World& ranks, const std::filesystem::path& checkpoints = {},
                     std::optional<int64_t> max_iterations = {}) {
  const DataParallel model(ranks, [&] { return NoisyTower(recipe.type); }, recipe.parallel);
  model->recomputes = recipe.recomputes;
  std::optional<torch::optim::SGD> plain;
  std::unique_ptr<Optimizer> optimizer;
  if (recipe.optimizer == "torch") {
    optimizer = std::make_unique<TorchOptimizer>(model, plain.emplace(model.parameters(), 0.05));
  } else {
    optimizer = tower_optimizer(recipe.optimizer, model);
  }
  const DataLoader loader(ranks, NoisySamples{recipe.loading.workers == 0}, recipe.loading);
  auto trainer = supervised_trainer(model, *optimizer, cross_entropy, recipe.training);
  trainer.attach("running", RunningAverage(Loss(cross_entropy), 0.5));
  trainer.attach("step loss", RunningAverage(0.9), &SupervisedOutput::loss);
  trainer.attach("own", OwnLoss());
  trainer.attach("places", WeightedByPlace());
  WeightAverage& average = trainer.attach(WeightAverage(model));
  if (!checkpoints.empty()) trainer.attach(Checkpointer({.folder = checkpoints, .resume = true}));
  trainer.run(loader, {.max_epochs = 2, .max_iterations = max_iterations});

  auto evaluator = supervised_evaluator(model);
  average.use_in(evaluator);
  evaluator.attach("loss", Loss(cross_entropy));
  const OutputStore& store = evaluator.attach("store", OutputStore(), &SupervisedOutput::predictions);
  evaluator.run(loader);

  TensorMap outcome = copies_of(weights_of(model));
  for (const auto& [name, value] : trainer.state().metrics) outcome["trainer " + name] = value.tensor();
  outcome["last loss"] = trainer.output().loss;
  outcome["evaluated"] = evaluator.state().metrics.at("loss").tensor();
  outcome["stored"] = at::cat(store.gather());
  const DataLoader whole(ranks, TensorDataset(seeded({17, Net::kInputs}, 1)), {.global_batch_size = 11});
  outcome["predicted"] = predict(model, whole).tensor();
  outcome["fingerprint " + model.fingerprint()] = at::zeros({});
  for (const auto& [name, tensor] : outcome) EXPECT_TRUE(tensor.cpu().isfinite().all().item<bool>()) << name;
  return outcome;
}

TEST_F(Exact, GivesOneRanksBitsForAnyRecipeAndLayout) {
  const World alone = lone();
  for (uint64_t seed = 0; seed < 16; ++seed) {
    SampleRandom random(seed);
    Recipe recipe = draw_recipe(random);
    const TensorMap expected = outcome_of(recipe, alone);
    vary_layout(recipe, random, world());
    SCOPED_TRACE(
        detail::concat("seed ", seed, ", ", recipe.optimizer, ", ", recipe.type, ", ", name_of(recipe.parallel)));
    expect_same_tensors(outcome_of(recipe, world()), expected, 0);
  }
}

TEST_F(Exact, KeepsItsBitsAcrossAResumeOnOtherRanksWithinAnEpoch) {
  const World alone = lone();
  for (const char* optimizer : {"adamw", "rule"}) {
    Recipe recipe{.training = {.accumulation_steps = 2, .max_grad_norm = 0.1},
                  .loading = {.global_batch_size = 10, .shuffle = true},
                  .optimizer = optimizer};
    const TensorMap expected = outcome_of(recipe, alone);
    const TemporaryFolder own;
    const std::filesystem::path folder = world().broadcast(own.path().string());
    if (world().rank() == 0) outcome_of(recipe, alone, folder, 2);
    recipe.parallel.sharding = Sharding::Parameters;
    outcome_of(recipe, world(), folder, 7);
    if (world().rank() == 0) expect_same_tensors(outcome_of(recipe, alone, folder), expected, 0);
    world().barrier();
  }
}

TEST_F(Exact, PackedSamplesGiveOneRanksBits) {
  const auto trained = [](const World& ranks, Sharding sharding) {
    const DataParallel model(ranks, [] { return Speaker(Leak::None, 0.3); }, {.sharding = sharding});
    AdamW optimizer(model, {.lr = 0.01});
    supervised_trainer(model, optimizer, Speaker::loss)
        .run(Texts::loader({.shuffle = true, .micro_batch_tokens = 60}, ranks), {.max_epochs = 2});
    return copies_of(weights_of(model));
  };
  const TensorMap expected = trained(lone(), Sharding::Optimizer);
  for (const Sharding sharding : kShardings) expect_same_tensors(trained(world(), sharding), expected, 0);
}

TEST_F(Exact, AddsThePiecesGradientsInTheirOrder) {
  const at::Tensor inputs = seeded({4 * piece_size() + 1, Net::kInputs}, 1);
  Net plain;
  plain.to(world().device());
  at::Tensor sum = at::zeros_like(plain.bias);
  double loss = 0;
  for (const at::Tensor& piece : on_device(inputs).split(piece_size())) {
    plain.zero_grad();
    const at::Tensor mean = mean_square(plain.forward(piece.clone()));
    mean.backward();
    sum += plain.bias.grad() * piece.size(0);
    loss += mean.item<double>() * static_cast<double>(piece.size(0));
  }

  DataParallel model(world(), Net(), kSmallBuckets);
  const DataLoader loader(world(), TensorDataset(inputs), {.global_batch_size = inputs.size(0)});
  for (const Pieces<Batch>& pieces : loader.in_pieces().pass(0)) {
    pieces.for_each(
        [&](const Batch& batch) { model.accumulate(mean_square(model(batch.inputs)), batch.sample_count()); });
    model.backward({}, 0);
    EXPECT_EQ(world().all_reduce(pieces.sample_count()), inputs.size(0));
  }
  const auto rows = static_cast<double>(inputs.size(0));
  EXPECT_TRUE(close(model->bias.grad(), sum * (1 / rows)));
  EXPECT_DOUBLE_EQ(model.loss().item<double>(), loss / rows);
  EXPECT_FALSE(model->heads[1].grad().defined());
  double squares = 0;
  for (const at::Tensor& parameter : model.parameters())
    squares += parameter.grad().defined() ? parameter.grad().to(at::kDouble).square().sum().item<double>() : 0;
  EXPECT_NEAR(model.clip_grad_norm(1).item<double>(), std::sqrt(squares), 1e-12);
}

TEST_F(Exact, GivesEachPieceItsOwnStreamAndKeepsTheBuffersOfTheFirst) {
  const at::Tensor inputs = seeded({3 * piece_size(), Net::kInputs}, 1);
  const DataParallel model(world(), NoisyTower(at::kFloat));
  const DataLoader loader(world(), TensorDataset(inputs), {.global_batch_size = inputs.size(0)});
  const at::Tensor before = detail::generator_state(at::kCPU);
  std::vector<at::Tensor> draws{at::empty({0})};
  for (const int64_t epoch : {0, 1}) {
    const at::Tensor mean = model->mean.clone();
    (*loader.in_pieces().pass(epoch).begin()).for_each([&](const Batch& batch) {
      EXPECT_TRUE(close(model->mean, mean));
      if (batch.sample_count() == 0) return;
      draws.push_back(at::rand({1}));
      static_cast<void>(model(batch.inputs));
    });
    EXPECT_TRUE(close(model->mean, mean.cpu().lerp(inputs.slice(0, 0, piece_size()).mean(0), 0.1), 1e-6));
  }
  EXPECT_EQ(std::get<0>(at::_unique(at::cat(world().all_gather(at::cat(draws))))).numel(), 6);
  EXPECT_TRUE(close(detail::generator_state(at::kCPU), before));
}

TEST_F(Exact, MetricsInALoopOfOnesOwnGiveTheBitsOfAnEnginesOnOneRank) {
  const TensorDataset rows(seeded({7 * piece_size() + 1, Net::kInputs}, 1));
  const DataLoaderOptions options{.global_batch_size = 3 * piece_size()};
  const auto make_metric = [] {
    const auto join = [](const MetricValue& left, const MetricValue& right) {
      return at::cat({left.tensor(), right.tensor()});
    };
    return DerivedMetric(join, WeightedByPlace(), RunningAverage(0.5));
  };

  const World alone = lone();
  const DataParallel model(alone, Net());
  auto evaluator = supervised_evaluator(model, [](const Batch& batch) { return StepResult{batch.inputs}; });
  evaluator.attach("both", make_metric());
  const at::Tensor expected = evaluator.run(DataLoader(alone, rows, options)).metrics.at("both").tensor();

  DerivedMetric metric = make_metric();
  WeightedByPlace without_update;
  for (const Pieces<Batch>& pieces : DataLoader(world(), rows, options).in_pieces()) {
    pieces.for_each([&](const Batch& batch) {
      metric.update(batch.inputs);
      if (batch.sample_count() > 0) without_update.take(batch.inputs);
    });
    metric.update({});
  }
  EXPECT_TRUE(close(metric.compute(world()).tensor(), expected, 0));
  EXPECT_TRUE(close(without_update.compute(world()).tensor(), expected.narrow(0, 0, 4), 0));
}

TEST_F(Exact, PutsABatchLongestFirstAndCutsItByThePieceSize) {
  const at::Tensor rows = at::arange(2 * piece_size() + 1);
  const std::vector<int64_t> tokens(rows.data_ptr<int64_t>(), rows.data_ptr<int64_t>() + rows.numel());
  const DataLoader loader(world(), TensorDataset(rows),
                          {.global_batch_size = 99, .micro_batch_size = 99, .tokens = tokens});
  int64_t number = world().rank();
  (*loader.in_pieces().pass(0).begin()).for_each([&](const Batch& batch) {
    EXPECT_TRUE(close(batch.inputs, rows.flip(0).slice(0, number * piece_size(), (number + 1) * piece_size())));
    number += world().size();
  });
  EXPECT_GE(number, 3);
  EXPECT_TRUE(close(
      predict(DataParallel(world(), Net()), loader, [](const Batch& batch) { return batch.inputs; }).tensor(), rows));
}

TEST_F(Exact, RefusesByNameWhatCannotBeExact) {
  DataParallel model(world(), Net());
  SGD optimizer(model, {.lr = 0.1});
  const at::Tensor inputs = seeded({piece_size() * world().size(), Net::kInputs}, 1);
  const DataLoader loader(world(), TensorDataset(inputs), {.global_batch_size = inputs.size(0)});
  const auto loss = [&] { return mean_square(model(on_device(inputs))); };
  const auto in_piece = [&](const std::function<void()>& work) {
    return [&, work] { (*loader.in_pieces().pass(0).begin()).for_each([&](const Batch& /*batch*/) { work(); }); };
  };
  EXPECT_TRUE(throws([&] { model.backward(loss(), 1); }, {"each loss must be that of one piece", "in_pieces()"}));
  EXPECT_TRUE(throws(in_piece([&] { model.backward(loss(), 1); }), {"backward({}, 0)"}));
  EXPECT_TRUE(throws(in_piece([&] { model.accumulate(loss(), 1), model.accumulate(loss(), 1); }), {"only once"}));
  EXPECT_TRUE(throws([&] { optimizer.zero_grad(); }, {"exact mode's gradients"}));
  torch::optim::SGD plain(model.parameters(), 0.1);
  EXPECT_TRUE(throws([&] { TorchOptimizer(model, plain).zero_grad(); }, {"exact mode's gradients"}));
  model.zero_grad();
  EXPECT_TRUE(throws([] { DataParallel(world(), SyncBatchNorm1d(world(), torch::nn::BatchNormOptions(3))); },
                     {"synchronised batch norms"}));

  auto trainer = supervised_trainer(model, optimizer, [&](const Batch& /*batch*/) { return loss(); });
  EXPECT_TRUE(throws([&] { trainer.run(std::vector{Batch{inputs}}); }, {"exact mode needs a DataLoader"}));
  trainer.on(Event::IterationCompleted, [&] { trainer.batch(); });
  EXPECT_TRUE(throws([&] { trainer.run(loader); }, {"a rank's batch is in pieces"}));
  EXPECT_TRUE(throws([&] { DataLoader(world(), TensorDataset(inputs), {.micro_batch_size = piece_size() - 1}); },
                     {"micro_batch_size", detail::concat("pieces of ", piece_size())}));
  SupervisedEngine own(world(), [](const Batch& /*batch*/) { return SupervisedOutput(); });
  EXPECT_TRUE(throws([&] { own.attach("mean", Average()); }, {"'mean'", "only to a supervised engine"}));
}

TEST(RanksReplicas, AreComparedForAModelThatSharesAnothersLoss) {
  if (world().size() == 1) GTEST_SKIP() << "one rank cannot differ from itself";
  DataParallel first(world(), Net());
  DataParallel second(world(), Net(), {.compare_replicas_every = 1});
  const at::Tensor element = second->bias.data()[0];
  if (world().rank() == 1) element.copy_(element.cpu().nextafter(at::full({}, 9.0)));
  const at::Tensor inputs = on_device(seeded({2, Net::kInputs}, 1));
  EXPECT_TRUE(
      throws([&] { first.backward(mean_square(first(inputs) + second(inputs)), 2, {.together_with = {second}}); },
             {"on rank 1 have drifted", "'bias'"}));
}

TEST(RanksReplicas, ADriftOfOneBitIsNamed) {
  DataParallel model(world(), Net(), {.compare_replicas_every = 2});
  const auto step = [&] {
    model.zero_grad();
    model.backward(mean_square(model(on_device(seeded({2, Net::kInputs}, 1)))), 2);
  };
  step();
  step();
  const std::string fingerprint = model.fingerprint();
  const at::Tensor element = model->second.data()[3][4];
  if (world().rank() == last_rank()) element.copy_(element.cpu().nextafter(at::full({}, 9.0)));
  step();
  EXPECT_EQ(model.fingerprint() == fingerprint, world().size() > 1);
  if (world().size() == 1) return;
  EXPECT_TRUE(throws(step, {detail::concat("on rank ", last_rank(), " have drifted"), "'second'"}));
}

TEST(Fingerprint, SeesTheSignOfALazilyNegatedView) {
  const at::Tensor values = seeded({5}, 1);
  EXPECT_EQ(detail::fingerprint_of({{"x", values._neg_view()}}), detail::fingerprint_of({{"x", -values}}));
}

TEST(RanksPieces, OutsideExactModeTheShareIsOnePiece) {
  const at::Tensor inputs = seeded({7, 2}, 1);
  std::vector<at::Tensor> seen;
  for (const Pieces<Batch>& pieces : DataLoader(world(), TensorDataset(inputs), {.global_batch_size = 7}).in_pieces())
    pieces.for_each([&](const Batch& batch) { seen.push_back(batch.inputs); });
  ASSERT_EQ(seen.size(), 1);
  EXPECT_TRUE(close(seen[0], own_rows(inputs)));
}

/// Sequences with a class at each position. A few are long enough to be worth a piece of their own on a GPU.
struct UnevenSequences {
  static constexpr int64_t kBatch = 12;

  /// Its last batch is one sample.
  [[nodiscard]] static int64_t size() { return 2 * kBatch + 1; }
  [[nodiscard]] static int64_t length_of(int64_t index) { return index % 9 == 4 ? 900 + index : 1 + index * 37 % 120; }

  [[nodiscard]] static Batch get(int64_t index) {
    return {seeded({length_of(index), Net::kInputs}, index), at::arange(length_of(index)).add(index).remainder(5)};
  }

  [[nodiscard]] static DataLoader<Batch> loader(std::optional<int64_t> micro_batch_size, bool by_tokens) {
    DataLoaderOptions options{.global_batch_size = kBatch, .micro_batch_size = micro_batch_size};
    for (int64_t index = 0; by_tokens && index < size(); ++index) options.tokens.push_back(length_of(index));
    return {world(), UnevenSequences(), options, PadCollate()};
  }

  /// The mean loss over the tokens of `count` samples from `first` on, with no padding.
  [[nodiscard]] static at::Tensor loss(const Tower& tower, int64_t first, int64_t count) {
    std::vector<at::Tensor> inputs, targets;
    for (int64_t index = first; index < std::min(first + count, size()); ++index) {
      inputs.push_back(get(index).inputs);
      targets.push_back(get(index).targets);
    }
    return at::cross_entropy_loss(tower.forward(at::cat(inputs)), at::cat(targets));
  }

  /// After an epoch of plain LibTorch.
  [[nodiscard]] static Tower trained(int64_t samples_in_step = kBatch) {
    Tower tower;
    std::vector<at::Tensor> parameters = tower.parameters();
    std::erase_if(parameters, [&](const at::Tensor& it) { return it.is_same(tower.tied); });
    parameters.push_back(tower.tied);  // It has two names, and would be updated twice.
    torch::optim::SGD plain(parameters, kRate);
    for (int64_t first = 0; first < size(); first += samples_in_step) {
      plain.zero_grad();
      loss(tower, first, samples_in_step).backward();
      plain.step();
    }
    return tower;
  }

  static constexpr double kRate = 0.1;
};

/// A step function for UnevenSequences.
auto tagging_by(const DataParallel<Tower>& model, int64_t most_rows = UnevenSequences::kBatch) {
  return [model, most_rows](const Batch& batch) {
    EXPECT_LE(batch.sample_count(), most_rows);
    if (model.holds_collectives()) model.world().labelled("the model's own").barrier();
    const at::Tensor logits = model(batch.inputs.flatten(0, 1));
    return StepResult{logits, batch.targets.flatten(), CrossEntropy()(logits, batch.targets.flatten())};
  };
}

/// Each is a micro_batch_size, and whether there are tokens.
constexpr std::array<std::pair<std::optional<int64_t>, bool>, 4> kWaysToCut{
    {{1, false}, {5, false}, {std::nullopt, true}, {2, true}}};

TEST(RanksPieces, TrainAsOneProcessDoesOnTheWholeBatch) {
  const std::array references{UnevenSequences::trained(), UnevenSequences::trained(2 * UnevenSequences::kBatch)};
  for (int choice = 0; const auto& [most_rows, by_tokens] : kWaysToCut) {
    const DataLoader loader = UnevenSequences::loader(most_rows, by_tokens);
    for (const Sharding sharding : kShardings) {
      SCOPED_TRACE(++choice);
      const bool accumulates = choice % 2 == 0;
      const DataParallel model = sharded_tower({.holds_collectives = choice % 4 == 1, .sharding = sharding});
      SGD optimizer(model, {.lr = UnevenSequences::kRate});
      auto trainer = supervised_trainer(model, optimizer, tagging_by(model, most_rows.value_or(99)),
                                        {.accumulation_steps = accumulates ? 2 : 1});
      EXPECT_EQ(trainer.run(loader).iteration, 3);
      EXPECT_EQ(trainer.state().samples, UnevenSequences::size());
      expect_same_weights(model, references.at(accumulates ? 1 : 0), 1e-5);
    }
  }
}

TEST(RanksPieces, AStepInFloat16IsScaledAndSkippedAsAWhole) {
  const DataParallel model(world(), Net());
  SGD optimizer(model, {.lr = 0.5});
  const at::Tensor inputs = seeded({20, Net::kInputs}, 1);
  const at::Tensor targets = at::arange(20).remainder(Net::kOutputs);
  inputs[3][0] = INFINITY;
  inputs[3][1] = -INFINITY;
  supervised_trainer(model, optimizer, cross_entropy,
                     {.precision = Precision::Float16, .scaler = {.initial_scale = 64}})
      .run(DataLoader(world(), TensorDataset(inputs, targets), {.global_batch_size = 10, .micro_batch_size = 2}));
  const Net reference;
  at::cross_entropy_loss(reference.forward(inputs.slice(0, 10)), targets.slice(0, 10)).backward();
  torch::optim::SGD(reference.parameters(), 0.5).step();
  expect_same_weights(model, reference, 2e-3);
}

TEST(RanksPieces, MetricsAndPredictionsAreThoseOfWholeBatches) {
  const Tower reference;
  const auto loss_of = [&](int64_t first, int64_t count = UnevenSequences::kBatch) {
    return UnevenSequences::loss(reference, first, count).item<double>();
  };
  std::vector<at::Tensor> firsts;
  firsts.reserve(UnevenSequences::size());
  for (int64_t index = 0; index < UnevenSequences::size(); ++index)
    firsts.push_back(reference.forward(UnevenSequences::get(index).inputs[0]));

  const DataParallel model = sharded_tower({});
  auto evaluator = supervised_evaluator(model, tagging_by(model));
  evaluator.attach("loss", Loss(cross_entropy));
  evaluator.attach("running", RunningAverage(Loss(cross_entropy), 0.5));
  evaluator.attach("own", OwnLoss());
  const OutputStore& store = evaluator.attach("store", OutputStore(), [](const SupervisedOutput& output) {
    return output.targets.defined() ? output.targets.masked_select(output.targets.ge(0)) : at::Tensor();
  });
  const at::Tensor in_order = (evaluator.run(UnevenSequences::loader({}, false)), at::cat(store.gather()));
  for (const auto& [most_rows, by_tokens] : kWaysToCut) {
    const DataLoader loader = UnevenSequences::loader(most_rows, by_tokens);
    const auto& metrics = evaluator.run(loader).metrics;
    EXPECT_NEAR(metrics.at("loss"), loss_of(0, 99), 1e-5);
    EXPECT_NEAR(metrics.at("own"), loss_of(0, 99), 1e-5);
    EXPECT_NEAR(metrics.at("running"), (loss_of(0) + loss_of(12)) / 4 + loss_of(24) / 2, 1e-5);
    const at::Tensor stored = at::cat(store.gather());
    EXPECT_TRUE(by_tokens ? close(stored.bincount(), in_order.bincount()) : close(stored, in_order));
    const auto of_first_token = [&](const Batch& batch) { return model(batch.inputs.select(1, 0)); };
    EXPECT_TRUE(close(predict(model, loader, of_first_token).tensor(), at::stack(firsts), 1e-5));
  }
}

TEST(RanksPieces, AResumeMayCutOtherwiseAndSoMayALoopOfOnesOwn) {
  const Tower reference = UnevenSequences::trained();
  const TemporaryFolder folder;
  for (const int64_t iteration : {1, 2, 3}) {
    const DataParallel model = sharded_tower({});
    SGD optimizer(model, {.lr = UnevenSequences::kRate});
    auto trainer = supervised_trainer(model, optimizer, tagging_by(model));
    trainer.attach(Checkpointer({.folder = folder.path(), .resume = true}));
    const DataLoader loader = UnevenSequences::loader(iteration == 1 ? std::optional(2) : std::nullopt, iteration == 3);
    EXPECT_EQ(trainer.run(loader, {.max_iterations = iteration}).resumed, iteration > 1);
    if (iteration == 3) expect_same_weights(model, reference, 1e-5);
  }

  DataParallel model = sharded_tower({});
  SGD optimizer(model, {.lr = UnevenSequences::kRate});
  for (const Pieces<Batch>& pieces : UnevenSequences::loader(3, true).in_pieces()) {
    pieces.for_each([&](const Batch& batch) {
      const WeightedLoss loss = tagging_by(model, 3)(batch).loss.value();
      model.accumulate(loss.mean, loss.weight.value());
    });
    model.backward({}, 0);
    optimizer.step();
    optimizer.zero_grad();
  }
  expect_same_weights(model, reference, 1e-5);
}

TEST(RanksPieces, TokensGiveEvenWorkAndLittlePadding) {
  constexpr int64_t kSamples = 120;
  const int64_t scale = world().device().is_cpu() ? 1 : 40;
  std::vector<int64_t> tokens(kSamples);
  for (int64_t index = 0; index < kSamples; ++index) tokens[index] = scale * (20 + 2400 / (4 + index * 53 % 100));
  const at::Tensor lengths = at::tensor(tokens);
  const auto pieces_of = [](const at::Tensor& rows, const std::vector<int64_t>& counts) {
    std::vector<at::Tensor> own;
    const DataLoader loader(world(), TensorDataset(rows), {.global_batch_size = kSamples, .tokens = counts});
    (*loader.in_pieces().pass(0).begin()).for_each([&](const Batch& batch) { own.push_back(batch.inputs.cpu()); });
    EXPECT_EQ(world().all_reduce(std::ssize(own), ReduceOp::Max), std::ssize(own));
    return own;
  };
  int64_t padded = 0;
  const std::vector<at::Tensor> pieces = pieces_of(lengths, tokens);
  for (const at::Tensor& piece : pieces) padded += piece.numel() > 0 ? piece.numel() * piece.max().item<int64_t>() : 0;
  // Shares of equal rows would each be padded to about 7 times their tokens.
  EXPECT_LT(world().all_reduce(padded, ReduceOp::Max) * world().size(), 1.25 * lengths.sum().item<double>());
  EXPECT_LT(std::ssize(pieces), 20);

  // Where no cut saves padding, none is made.
  const std::vector<at::Tensor> alike = pieces_of(lengths, std::vector<int64_t>(kSamples, 500));
  ASSERT_EQ(alike.size(), 1);
  EXPECT_TRUE(close(alike[0], own_rows(lengths)));
}

TEST(RanksPieces, KnowTheSampleBeforeThemInTheBatch) {
  struct Partners {
    [[nodiscard]] static int64_t size() { return 7; }
    [[nodiscard]] static Batch fetch(const detail::ShareRequest& request) {
      const auto first = static_cast<double>(request.indices.front());
      return {at::full({1}, first), at::full({1}, request.before ? static_cast<double>(request.before(1)) : 0.0)};
    }
  };
  const DataLoader loader(world(), Partners(), {.global_batch_size = 7, .micro_batch_size = 1});
  (*loader.in_pieces().pass(0).begin()).for_each([&](const Batch& batch) {
    EXPECT_TRUE(close(batch.targets.cpu(), batch.inputs.cpu().add(6).remainder(7)));
  });
}

TEST(RanksPieces, WhatCannotTakeThemIsRefusedByName) {
  const TensorDataset rows(seeded({8, Net::kInputs}, 1));
  const auto load = [&](const DataLoaderOptions& options) { return [=] { DataLoader(world(), rows, options); }; };
  EXPECT_TRUE(throws(load({.micro_batch_size = 0}), {"micro_batch_size", "not 0"}));
  EXPECT_TRUE(throws(load({.tokens = {1, 2}}), {"2 counts of tokens for 8 samples"}));
  EXPECT_TRUE(throws(load({.tokens = {1, 2, -3, 4, 5, 6, 7, 8}}), {"sample 2", "-3 tokens"}));
  const auto decode = [](const TarSample& /*sample*/, SampleRandom& /*random*/) { return Batch(); };
  EXPECT_TRUE(throws([&] { ShardLoader(world(), TarShards(), decode, {.micro_batch_size = 2}); },
                     {"micro_batch_size", "ShardLoader"}));

  DataLoader loader(world(), rows, {.global_batch_size = 8, .micro_batch_size = 1});
  EXPECT_TRUE(throws([&] { loader.begin(); }, {"micro_batch_size", "in_pieces()"}));
  SupervisedEngine own(world(), [](const Batch& /*batch*/) { return SupervisedOutput(); });
  EXPECT_TRUE(throws([&] { own.run(loader); }, {"micro_batch_size", "in_pieces()"}));

  const DataParallel model = sharded_tower({});
  SGD optimizer(model, {.lr = 0.1});
  const auto train = [&](const std::function<at::Tensor(const Batch&)>& step, const DataLoader<Batch>& data) {
    return [&, step, data] { supervised_trainer(model, optimizer, step).run(data); };
  };
  const auto summed = [&](const Batch& batch) { return model(batch.inputs).sum(); };
  const auto teaching = [&](const Batch& batch) { return model->frozen.mul_(0.9), mean_square(model(batch.inputs)); };
  EXPECT_TRUE(throws(train(summed, loader), {"a sum", "pieces"}));
  EXPECT_TRUE(throws(train(teaching, loader), {"'frozen'", "micro_batch_size"}));
  if (world().size() == 1) return;
  EXPECT_TRUE(throws(load({.micro_batch_size = 1 + world().rank()}), {"micro_batch_size 2", "micro_batch_size 1"}));
  EXPECT_TRUE(throws(load({.tokens = std::vector<int64_t>(8, world().rank())}), {"tokens of checksum"}));
  EXPECT_TRUE(throws(train(summed, DataLoader(World::alone(), rows, {.micro_batch_size = 1})), {"the same World"}));
}

}  // namespace
}  // namespace lockstep::testing
