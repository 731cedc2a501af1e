#include <lockstep/handlers/metrics/metrics.h>

#include <cmath>
#include <ranges>

#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <lockstep/engine/data/data_loader.h>
#include <lockstep/engine/supervised.h>

#include "simulated_gpu/simulated_gpu.h"
#include "support/operator_calls.h"
#include "support/testing.h"

namespace lockstep::testing {
namespace {

/// An engine whose inputs are already the predictions.
SupervisedEngine scorer() {
  return {world(), [](const Batch& batch) { return SupervisedOutput{batch.inputs, batch.targets}; }};
}

TEST(RanksMetrics, NoSampleIsPaddedOrRepeated) {
  const at::Tensor scores = at::tensor({1.0F, 0.0F}).expand({5, 2});
  for (const int64_t batch_size : {1, 2, 5, 64}) {
    SupervisedEngine engine = scorer();
    engine.attach("accuracy", Accuracy());
    DataLoader loader(world(), TensorDataset(scores, at::tensor({0L, 1L, 1L, 1L, 1L})),
                      {.global_batch_size = batch_size});
    EXPECT_EQ(engine.run(loader, {.max_epochs = 2}).metrics.at("accuracy"), 1.0 / 5);
  }
}

TEST(RanksMetrics, AMacroMeanCanLeaveOutAbsentClasses) {
  // Of 4 classes, 0 has an IoU of 1/2, 1 of 1, 2 is only predicted, and 3 is absent.
  const at::Tensor scores = at::tensor({1.0F, 0.0F, 0.0F, 0.0F, 0.0F, 0.0F, 1.0F, 0.0F, 0.0F, 1.0F, 0.0F, 0.0F});
  SupervisedEngine engine = scorer();
  engine.attach("all", IoU({.average = Averaging::Macro}));
  engine.attach("present", IoU({.average = Averaging::Macro, .skip_absent_classes = true}));
  engine.run(
      DataLoader(world(), TensorDataset(scores.view({3, 4}), at::tensor({0L, 0L, 1L})), {.global_batch_size = 3}));
  EXPECT_EQ(engine.state().metrics.at("all"), 1.5 / 4);
  EXPECT_EQ(engine.state().metrics.at("present"), 1.5 / 3);
}

TEST(RanksMetrics, EqualTheValueOfOneProcessHoweverOftenTheyAreRead) {
  const at::Tensor scores = seeded({23, 4, 3}, 1, at::kDouble);
  const at::Tensor targets =
      seeded({23, 3}, 2).add(1).mul(2).to(at::kLong).masked_fill(seeded({23, 3}, 3).lt(0), kIgnoredTarget);
  targets.narrow(0, 0, 5).fill_(kIgnoredTarget);
  SupervisedEngine engine = scorer();
  const Metric& accuracy = engine.attach("accuracy", Accuracy());
  engine.attach("loss", Loss(cross_entropy));
  engine.on(Event::IterationCompleted.after(1),
            [&] { EXPECT_EQ(double(accuracy.compute(world())), double(accuracy.compute(world()))); });
  const auto& metrics =
      engine.run(DataLoader(world(), TensorDataset(scores, targets), {.global_batch_size = 5})).metrics;
  EXPECT_EQ(metrics.at("accuracy"),
            scores.argmax(1).eq(targets).sum().item<double>() / targets.ge(0).sum().item<double>());
  EXPECT_NEAR(metrics.at("loss"), at::cross_entropy_loss(scores, targets).item<double>(), 1e-12);
}

TEST(RanksMetrics, ARankZeroHandlerMayReadButNotReduce) {
  SupervisedEngine engine = scorer();
  const Metric& accuracy = engine.attach("accuracy", Accuracy());
  int checks = 0;
  engine.on(Event::EpochCompleted, {on_rank_zero, "report"}, [&] {
    EXPECT_TRUE(throws([&] { std::ignore = accuracy.compute(world()); },
                       {"all_gather", "the metric 'accuracy'", "handler 'report'"}));
    EXPECT_EQ(engine.state().metrics.at("accuracy"), 1.0 / world().size());
    EXPECT_EQ(accuracy.compute_local(), 1.0);
    ++checks;
  });
  engine.run(std::vector<Batch>{{at::tensor({1}), at::tensor({world().rank() == 0 ? 1 : 0})}});
  EXPECT_EQ(world().all_reduce(checks), 1);
}

TEST(RanksMetrics, ARunThatEndsEarlyStillHasItsValue) {
  SupervisedEngine engine = scorer();
  engine.attach("accuracy", Accuracy());
  DataLoader loader(world(), TensorDataset(at::tensor({1, 1, 1, 1}), at::tensor({1, 0, 0, 0})),
                    {.global_batch_size = 2});
  EXPECT_EQ(engine.run(loader, {.max_iterations = 1}).metrics.at("accuracy"), 0.5);
}

/// A metric, and a batch of 11 samples for it.
struct Specimen {
  std::function<std::unique_ptr<MetricBase>()> make;
  at::Tensor predictions;
  at::Tensor targets;
};

std::map<std::string, Specimen> specimens() {
  const at::Tensor scores = seeded({11, 3}, 1).mul(8).round().div(8);  // 16-bit floats hold these exactly.
  const at::Tensor classes = at::tensor({0L, 1L, 2L, 2L, kIgnoredTarget, 1L, 0L, 0L, 2L, 1L, 1L});
  const at::Tensor marks = seeded({11, 3}, 2).gt(0);
  const at::Tensor numbers = seeded({11}, 3);
  std::map<std::string, Specimen> all;
  const auto add = [&]<class Kind>(const char* name, const Kind& metric, const at::Tensor& targets) {
    all[name] = {[metric] { return std::make_unique<Kind>(metric); },
                 (targets.is_same(numbers) ? scores.select(1, 0) : scores).to(world().device()),
                 targets.to(world().device())};
  };
  add("accuracy", Accuracy(), classes);
  add("multilabel accuracy", Accuracy({.multilabel = true, .threshold = 0}), marks);
  add("top 2", TopKAccuracy(2), classes);
  add("precision", PrecisionScore({.average = Averaging::Weighted}), classes);
  add("recall", RecallScore({.average = Averaging::Samples, .without_class = 0, .multilabel = true, .threshold = 0}),
      marks);
  add("binary F", FBetaScore(2, {.threshold = 0}), marks);
  add("IoU", IoU({.without_class = 1}), classes);
  add("report", ClassificationReport(), classes);
  add("confusion", ConfusionMatrix(), classes);
  add("ROC", RocAuc(), marks);
  add("average precision", AveragePrecision({.average = Averaging::Micro}), marks);
  add("MAE", MeanAbsoluteError(), numbers);
  add("RMSE", RootMeanSquaredError(), numbers);
  add("R2", R2Score(), numbers);
  add("loss", Loss(cross_entropy), classes);
  add("squared loss", Loss(mean_squared_error), numbers);
  add("perplexity", Perplexity(), classes);
  add("average", Average(), classes);
  all["derived"] = all["accuracy"];
  all["derived"].make = [] { return std::make_unique<DerivedMetric>(std::minus<double>(), Accuracy(), Perplexity()); };
  return all;
}

at::Tensor value_after(MetricBase&& metric, const at::Tensor& predictions, const at::Tensor& targets) {
  metric.update(predictions, targets);
  return metric.compute_local().tensor();
}

TEST(RanksMetrics, AllSurviveEmptyRanksAndACheckpointOnAnotherRankCount) {
  for (const auto& [name, specimen] : specimens()) {
    SCOPED_TRACE(name);
    const auto& [make, predictions, targets] = specimen;
    const at::Tensor expected = value_after(std::move(*make()), predictions, targets);

    // The first two samples leave most ranks empty, and the checkpoint follows them.
    SupervisedEngine engine = scorer();
    const auto first = make();
    const auto second = make();
    first->attach_to(engine, "first");
    second->attach_to(engine, "second");
    first->update(own_rows(predictions.slice(0, 0, 2)), own_rows(targets.slice(0, 0, 2)));
    const StateDict saved = first->state_dict();
    second->load_state_dict(saved);
    second->update(own_rows(predictions.slice(0, 2)), own_rows(targets.slice(0, 2)));
    for (int reading = 0; reading < 2; ++reading) EXPECT_TRUE(close(second->compute(world()).tensor(), expected, 1e-6));

    const auto alone = make();
    alone->load_state_dict(saved);
    EXPECT_TRUE(close(value_after(std::move(*alone), predictions.slice(0, 2), targets.slice(0, 2)), expected, 1e-6));
  }
}

TEST(Metrics, NoneWaitsKeepsAGraphOrMindsSixteenBits) {
  ASSERT_FALSE(waiting_operators([] { std::ignore = at::zeros({}).item<double>(); }).empty());
  for (const auto& [name, specimen] : specimens()) {
    SCOPED_TRACE(name);
    const auto metric = specimen.make();
    EXPECT_THROW(std::ignore = metric->compute_local(), NoSamplesError);
    const at::Tensor leaf = specimen.predictions.clone().requires_grad_();
    const auto update_twice = [&, &targets = specimen.targets] {
      for (int batch = 0; batch < 2; ++batch) metric->update(leaf.mul(1), targets);
    };
    std::set<std::string> expected;
    if (name == "loss" && leaf.is_cpu()) expected = {"aten::item"};  // A Weight reads a count that is on the host.
    const int64_t waits = simulated::host_waits();
    EXPECT_EQ(waiting_operators(update_twice), expected);
    EXPECT_EQ(simulated::host_waits(), waits);
    EXPECT_EQ(leaf.use_count(), 1);  // A graph would hold it.
    for (const at::ScalarType type : {at::kHalf, at::kBFloat16}) {
      EXPECT_TRUE(close(value_after(std::move(*specimen.make()), specimen.predictions.to(type), specimen.targets),
                        value_after(std::move(*specimen.make()), specimen.predictions, specimen.targets)));
    }
  }
}

TEST(Metrics, AllNameBadShapesAndLabels) {
  for (const auto& [name, specimen] : specimens()) {
    if (name == "average") continue;
    SCOPED_TRACE(name);
    const auto score = [&, &given = specimen](const at::Tensor& targets) {
      value_after(std::move(*given.make()), given.predictions, targets);
    };
    EXPECT_TRUE(throws([&] { score(at::zeros({5}, at::kLong)); }, {"float32[11", "and int64[5]"}));
    EXPECT_TRUE(throws([&] { score({}); }, {"needs", "float32[11"}));
    if (specimen.targets.is_floating_point()) continue;
    const at::Tensor targets = specimen.targets.to(at::kLong, false, true);
    targets.view({-1})[0].fill_(-3);
    targets.view({-1})[1].fill_(1'000'000);
    EXPECT_TRUE(throws([&] { score(targets); }, {"targets from 0 to", "2 other values, from -3 to 1000000"}));
  }
}

TEST(RanksMetrics, ABadLabelNamesItsRankOnAllRanks) {
  Accuracy accuracy;
  accuracy.update(at::zeros({1, 3}), at::tensor({world().rank() == world().size() - 1 ? 3 : 0}));
  const std::string where = world().size() > 1 ? detail::concat(" on rank ", world().size() - 1) : "";
  EXPECT_TRUE(throws([&] { std::ignore = accuracy.compute(world()); }, {"from 0 to 2", "but saw 3" + where}));
}

TEST(Metrics, RefuseWhatTheyCannotScore) {
  const at::Tensor nans = at::full({2, 3}, NAN);
  const at::Tensor zeros = at::zeros({2}, at::kLong);
  EXPECT_THROW(value_after(Accuracy(), nans, at::full({2}, kIgnoredTarget)), NoSamplesError);
  EXPECT_TRUE(throws([&] { value_after(Accuracy(), at::tensor({0.7}), at::tensor({1})); }, {"0 or 1", "saw 0.7"}));
  EXPECT_TRUE(throws([&] { value_after(Accuracy(), nans, at::tensor({0.0, 1.5})); }, {"saw 1.5"}));
  EXPECT_TRUE(throws([&] { value_after(Accuracy(), {}, zeros); }, {"predictions for its targets"}));
  EXPECT_EQ(value_after(Accuracy(), nans, zeros).item<double>(), 0);
  EXPECT_EQ(value_after(TopKAccuracy(2), nans, zeros).item<double>(), 0);
  EXPECT_EQ(value_after(RecallScore(), nans, zeros).sum().item<double>(), 0);
  EXPECT_TRUE(throws([&] { value_after(ConfusionMatrix(), nans, zeros); }, {"NaN", "2 of its targets"}));
  EXPECT_TRUE(throws([&] { value_after(RocAuc(), nans.select(1, 0), zeros); }, {"saw NaN"}));
  EXPECT_TRUE(throws([&] { value_after(RocAuc(), at::zeros({2}), zeros); }, {"0 targets of 1 and 2 of 0"}));
  EXPECT_TRUE(throws([&] { value_after(R2Score(), at::zeros({2}), at::full({2}, 0.1)); }, {"all its targets are 0.1"}));
  EXPECT_TRUE(throws([&] { value_after(TopKAccuracy(4), nans, zeros); }, {"4 or more classes"}));
  EXPECT_TRUE(throws([&] { value_after(IoU({.without_class = 3}), nans, zeros); }, {"class 3 of 3"}));
  EXPECT_TRUE(throws([] { RecallScore({.average = Averaging::Samples}); }, {"'multilabel'"}));

  RecallScore recall;
  recall.update(nans, zeros);
  EXPECT_TRUE(throws([&] { recall.update(at::zeros({2, 4}), zeros); }, {"Recall", "[3, 3]", "[3, 4]"}));
}

TEST(Metrics, HandleTiesThresholdsAndIgnoredTargets) {
  const at::Tensor ties = at::zeros({4, 3});
  const at::Tensor targets = at::tensor({0, 1, 2, 255}).to(at::kByte);
  EXPECT_EQ(value_after(Accuracy({.ignored_target = 255}), ties, targets).item<double>(), 1.0 / 3);
  EXPECT_EQ(value_after(TopKAccuracy(2, 255), ties, targets).item<double>(), 2.0 / 3);
  EXPECT_TRUE(close(
      value_after(ConfusionMatrix({.threshold = 0.5}), at::tensor({0.9, 0.5, 0.6}).view({3, 1}), at::tensor({1, 1, 0})),
      at::tensor({0.0, 1.0, 1.0, 1.0}, at::kDouble).view({2, 2})));

  // Label 0 is ranked perfectly, with one positive. Label 1 has two, and half of its pairs are in order.
  const at::Tensor scores = at::tensor({0.9, 0.1, 0.2, 0.5, 0.1, 0.9, 1.0, 0.0}).view({4, 2});
  const at::Tensor marks = at::tensor({1L, 1L, 0L, 0L, 0L, 1L, kIgnoredTarget, kIgnoredTarget}).view({4, 2});
  EXPECT_TRUE(close(value_after(RocAuc({Averaging::None}), scores, marks), at::tensor({1.0, 0.5}, at::kDouble)));
  EXPECT_EQ(value_after(RocAuc({Averaging::Weighted}), scores, marks).item<double>(), 2.0 / 3);
  EXPECT_EQ(value_after(RocAuc({Averaging::Micro}), scores, marks).item<double>(), 6.5 / 9);
}

TEST(RanksMetrics, R2DoesNotDependOnTheTargetsMean) {
  const at::Tensor targets = seeded({12}, 1, at::kDouble);
  const at::Tensor predictions = targets.add(seeded({12}, 2, at::kDouble).div(3));
  R2Score far;
  for (int64_t first = 0; first < 12; first += 4) {
    far.update(own_rows(predictions.narrow(0, first, 4)).add(1e8), own_rows(targets.narrow(0, first, 4)).add(1e8));
  }
  const at::Tensor unexplained =
      predictions.sub(targets).square().sum().div(targets.sub(targets.mean()).square().sum());
  EXPECT_NEAR(far.compute(world()), 1 - unexplained.item<double>(), 1e-6);
}

TEST(RanksMetrics, SumsOnTheHostLoseNothingToRounding) {
  // Plain sums of float64 would lose the ones of the first column, and the least term of the second.
  const at::Tensor rows = at::tensor({1e30, 1e40, 1.0, 1e20, 1.0, 3.0, -1e30, -1e40, 1.0, -1e20}).view({5, 2});
  Average average;
  for (int64_t row = world().rank(); row < rows.size(0); row += world().size()) {
    average.update(rows.narrow(0, row, 1));
    average.load_state_dict(average.state_dict());
  }
  Average copy = average;
  copy.update(rows);
  EXPECT_TRUE(close(average.compute(world()).tensor(), at::tensor({3.0 / 5, 3.0 / 5}), 0));
}

TEST(Metrics, LoadTheTotalsOfAnEarlierReleasesExactMode) {
  Average average;
  average.load_state_dict(StateDict({.tensors = {{"exact:", at::zeros({0})},
                                                 {"count", at::tensor({2.0}).squeeze()},
                                                 {"sum", at::tensor({1e30}).squeeze()},
                                                 {"residues:sum", at::tensor({6.0})}}}));
  average.update(at::tensor({-1e30}));
  EXPECT_EQ(average.compute_local(), 2);
  EXPECT_FALSE(average.state_dict().contents().tensors.contains("exact:"));
}

TEST(Metrics, AReportPrintsAsATable) {
  const at::Tensor report = value_after(ClassificationReport(), at::tensor({0, 1, 1, 1}), at::tensor({0, 0, 0, 1}));
  EXPECT_EQ(ClassificationReport::format(report, {"café", "dog"}),
            "                precision   recall   F-score   targets\n"
            "café               1.0000   0.3333    0.5000         3\n"
            "dog                0.3333   1.0000    0.5000         1\n"
            "mean               0.6667   0.6667    0.5000         4\n"
            "weighted mean      0.8333   0.5000    0.5000         4\n");
  EXPECT_TRUE(throws([&] { ClassificationReport::format(report, {"cat"}); }, {"2 classes", "1 names"}));
}

TEST(RanksMetrics, UsagesAreByEpochBatchFilterOrRun) {
  // Only the last rank has samples, and none in iteration 2.
  Engine<int, at::Tensor> engine(world(), [](EngineBase& running, int /*batch*/) {
    const int64_t iteration = running.state().iteration;
    return world().rank() == world().size() - 1 && iteration != 2 ? at::tensor({iteration}) : at::Tensor();
  });
  engine.attach("epoch", Average());
  engine.attach("batch", Average(), MetricUsage::per_batch());
  engine.attach("pair", Average(), MetricUsage::per_batch(2));
  engine.attach("filtered", Average(), MetricUsage{.update = Event::IterationCompleted.once({1, 4, 5})});
  engine.attach("run", Average(), MetricUsage::running(Event::EpochCompleted));
  engine.attach("moving", RunningAverage(0.5));
  engine.attach("moving, read rarely", RunningAverage(0.5), MetricUsage::running(Event::EpochCompleted));
  std::map<std::string, std::vector<double>> seen;
  engine.on(Event::IterationCompleted | Event::EpochCompleted, [&] {
    for (const auto& [name, value] : std::exchange(engine.state().metrics, {})) seen[name].push_back(value);
  });
  engine.run(std::views::iota(0, 3), {.max_epochs = 2});
  EXPECT_EQ(seen, (decltype(seen){{"epoch", {2, 5}},
                                  {"batch", {1, 3, 4, 5, 6}},
                                  {"pair", {1, 3.5, 5.5}},
                                  {"filtered", {1, 4.5}},
                                  {"run", {2, 3.8}},
                                  {"moving", {1, 1, 2, 3, 4, 5}},
                                  {"moving, read rarely", {2, 5}}}));
}

TEST(Metrics, AStopKeepsAValueWhoseTotalsWereReset) {
  Engine<int, int> engine([](int batch) { return batch; });
  engine.attach("mean", Average(), MetricUsage{.reset = Event::EpochCompleted});
  engine.on(Event::EpochCompleted, [&] { engine.terminate(); });
  EXPECT_EQ(engine.run(std::vector{1, 3}).metrics.at("mean"), 2);
}

TEST(Metrics, AnEpochWithNoSamplesIsAnError) {
  Engine<int, at::Tensor> engine([](int /*batch*/) { return at::Tensor(); });
  engine.attach("mean", Average());
  EXPECT_TRUE(throws([&] { engine.run(std::vector{0}); }, {"the metric 'mean' has had no samples"}));
}

TEST(RanksMetrics, FrequencyCountsAllRanksByTheEnginesClock) {
  Seconds now(50);
  Engine<int, int> engine(world(), [&](int tokens) {
    now += Seconds(2);
    return tokens * (world().rank() + 1);
  });
  engine.set_clock([&] { return now; });
  engine.attach("tokens", Frequency());
  engine.on(Event::EpochCompleted, [&] { now += Seconds(100); });
  const double shares = world().size() * (world().size() + 1) / 2.0;
  EXPECT_NEAR(engine.run(std::vector{10, 30}, {.max_epochs = 2}).metrics.at("tokens"), shares * 40 / 4, 1e-9);
}

class LargestError : public Metric {
  void accumulate(const at::Tensor& predictions, const at::Tensor& targets) override {
    require(targets.ge(0), targets, "targets from 0 up");
    keep_greatest("error", predictions.sub(targets).abs().max());
  }
  [[nodiscard]] MetricValue finish(const TensorMap& totals) const override { return totals.at("error"); }
};

TEST(RanksMetrics, OneOfTheUsersOwnIsDistributed) {
  LargestError metric;
  metric.update(own_rows(at::tensor({1, 9})), own_rows(at::tensor({2, 3})));
  EXPECT_EQ(metric.compute(world()), 6);
  metric.update(at::tensor({0}), at::tensor({-4}));
  EXPECT_TRUE(throws([&] { std::ignore = metric.compute(world()); }, {"needs targets from 0 up, but saw -4"}));
}

TEST(Metrics, ScoresThatFitTheirTargetsEitherWayNeedTheirClassDim) {
  const at::Tensor last = on_device(seeded({6, 4, 4}, 1));
  const at::Tensor targets = on_device(seeded({6, 4}, 2).add(1).mul(2).to(at::kLong));
  const at::Tensor marks = on_device(seeded({6, 4, 4}, 3).gt(0));
  const auto check = [&](const auto& make, const at::Tensor& wanted) {
    const at::Tensor expected = value_after(make({}), last.flatten(0, 1), wanted.flatten(0, 1));
    const at::Tensor turned = wanted.dim() == 3 ? wanted.transpose(1, 2) : wanted;
    EXPECT_TRUE(close(value_after(make(-1), last, wanted), expected, 1e-6));
    EXPECT_TRUE(close(value_after(make(1), last.transpose(1, 2).contiguous(), turned), expected, 1e-6));
    EXPECT_TRUE(close(value_after(make({}), last.transpose(1, 2), turned), expected, 1e-6));
    EXPECT_TRUE(throws([&] { value_after(make(3), last, wanted); }, {"float32[6, 4, 4] along dimension 3"}));
    if (wanted.dim() == 3) return;
    EXPECT_TRUE(throws([&] { value_after(make({}), last, wanted); }, {"cannot tell the classes", "class_dim"}));
    EXPECT_TRUE(throws([&] { value_after(make({}), last.slice(1, 1), wanted.slice(1, 1)); }, {"class_dim to -1"}));
  };
  check([](ClassDim dim) { return Accuracy({.class_dim = dim}); }, targets);
  check([](ClassDim dim) { return TopKAccuracy(2, kIgnoredTarget, dim); }, targets);
  check([](ClassDim dim) { return RecallScore({.class_dim = dim}); }, targets);
  check([](ClassDim dim) { return RecallScore({.multilabel = true, .threshold = 0, .class_dim = dim}); }, marks);
  check([](ClassDim dim) { return ConfusionMatrix({.class_dim = dim}); }, targets);
  check([](ClassDim dim) { return RocAuc({.average = Averaging::None, .class_dim = dim}); }, marks);
  check([](ClassDim dim) { return Perplexity(kIgnoredTarget, dim); }, targets);
  check([](ClassDim dim) { return Loss(CrossEntropy({.class_dim = dim})); }, targets);
  check([](ClassDim dim) { return Loss(CrossEntropy({.class_dim = dim})); }, last.cos().softmax(-1));
  EXPECT_TRUE(throws([&] { cross_entropy(last, targets); }, {"cannot tell the classes", "CrossEntropy"}));
  EXPECT_TRUE(throws([&] { value_after(Loss(cross_entropy), last, targets); }, {"cannot tell the classes"}));
}

TEST(Metrics, AConfusionMatrixCountsInPlaceAndLeavesWhatWasSavedAlone) {
  const at::Tensor scores = on_device(seeded({5, 40}, 1));
  const at::Tensor targets = on_device(at::tensor({0L, 7L, 7L, kIgnoredTarget, 39L}));
  ConfusionMatrix matrix;
  matrix.update(scores, targets);
  const StateDict saved = matrix.state_dict();
  const at::Tensor once = matrix.compute_local().tensor();

  static thread_local std::vector<at::Tensor> tables;  // Kept, so that no two get one address.
  const auto note_tables = [](const at::RecordFunction& call, at::ObserverContext*) {
    for (const c10::IValue& made : call.outputs()) {
      if (made.isTensor() && made.toTensor().numel() == int64_t{40} * 40 &&
          made.toTensor().device() == world().device())
        tables.push_back(made.toTensor());
    }
  };
  const at::CallbackHandle handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(nullptr, note_tables).needsOutputs(true));
  matrix.update(scores, targets);
  at::removeCallback(handle);
  ASSERT_FALSE(tables.empty());
  EXPECT_TRUE(std::ranges::all_of(tables, [](const at::Tensor& table) { return table.is_alias_of(tables.front()); }));
  tables.clear();

  EXPECT_EQ(once.sum().item<double>(), 4);
  EXPECT_TRUE(close(matrix.compute_local().tensor(), once.mul(2)));
  matrix.load_state_dict(saved);
  EXPECT_TRUE(close(matrix.compute_local().tensor(), once));
}

}  // namespace
}  // namespace lockstep::testing
