#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <lockstep/engine/data/data_loader.h>
#include <lockstep/engine/supervised.h>
#include <lockstep/handlers/metrics/accuracy.h>
#include <lockstep/handlers/metrics/loss.h>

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

TEST(Accuracy, RefusesWhatItCannotScore) {
  const auto score = [](const at::Tensor& predictions, const at::Tensor& targets) {
    Accuracy accuracy;
    accuracy.update(predictions, targets);
    return double(accuracy.compute_local());
  };
  EXPECT_TRUE(throws([&] { score({}, {}); }, {"no samples"}));
  EXPECT_TRUE(throws([&] { score(at::zeros({2, 3}), at::full({2}, kIgnoredTarget)); }, {"no samples"}));
  EXPECT_TRUE(throws([&] { score(at::zeros({2, 3}), at::zeros({3}, at::kLong)); }, {"float32[2, 3] and int64[3]"}));
  EXPECT_TRUE(
      throws([&] { score(at::zeros({2, 3}), at::tensor({0, 3})); }, {"1 labels that are invalid for 3 classes"}));
  EXPECT_TRUE(throws([&] { score(at::tensor({0.7}), at::tensor({1})); }, {"must be 0 or 1"}));
  EXPECT_EQ(score(at::full({2, 3}, NAN), at::zeros({2}, at::kLong)), 0);
}

}  // namespace
}  // namespace lockstep::testing
