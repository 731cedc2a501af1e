// The supervised engines and `predict` on batches of several inputs, and on models of several outputs.

#include <torch/optim/sgd.h>

#include <lockstep/distributed/optim/sgd.h>
#include <lockstep/engine/predict.h>
#include <lockstep/engine/supervised.h>
#include <lockstep/handlers/metrics/loss.h>

#include "support/models.h"

namespace lockstep::testing {
namespace {

struct MaskedNet : Net {
  [[nodiscard]] std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& values, const at::Tensor& mask) const {
    const at::Tensor logits = Net::forward(values * mask);
    return {logits, logits.mean()};
  }
};

/// 11 samples, so that in batches of 5 the last leaves ranks without any.
struct Texts {
  at::Tensor values = seeded({11, Net::kInputs}, 1);
  at::Tensor mask = seeded({11, Net::kInputs}, 2).gt(0);
  at::Tensor labels = seeded({11}, 3).add(1).mul(1.5).to(at::kLong);

  [[nodiscard]] at::Tensor logits(const MaskedNet& net) const { return std::get<0>(net.forward(values, mask)); }

  [[nodiscard]] MaskedNet trained() const {
    MaskedNet net;
    torch::optim::SGD optimizer(net.parameters(), 0.3);
    for (const int64_t first : {0, 5, 10}) {
      optimizer.zero_grad();
      at::cross_entropy_loss(logits(net).slice(0, first, first + 5), labels.slice(0, first, first + 5)).backward();
      optimizer.step();
    }
    return net;
  }
};

template <class Make>
struct SamplesOf {
  Make make;

  [[nodiscard]] int64_t size() const { return 11; }
  [[nodiscard]] auto get(int64_t index) const { return make(Texts(), index); }
};

template <class Make>
auto loader_of(Make make) {
  return DataLoader(world(), SamplesOf<Make>{make}, {.global_batch_size = 5});
}

template <class Data>
void expect_plain_trainer_learns(const Data& data) {
  const DataParallel model(world(), MaskedNet());
  SGD optimizer(model, {.lr = 0.3});
  EXPECT_EQ(supervised_trainer(model, optimizer, cross_entropy).run(data).samples, 11);
  expect_same_weights(model, Texts().trained(), 1e-5);
  EXPECT_TRUE(close(predict(model, data), Texts().logits(Texts().trained()).detach(), 1e-5));
}

TEST(RanksAnyBatch, SeveralInputsComeAsFieldsTreesOrTuples) {
  const Texts all;
  expect_plain_trainer_learns(
      DataLoader(world(), TensorDataset({all.values, all.mask}, all.labels), {.global_batch_size = 5}));
  expect_plain_trainer_learns(loader_of([](const Texts& it, int64_t row) {
    return TensorTree{it.values[row], it.mask[row], {"labels", it.labels[row]}};
  }));
  expect_plain_trainer_learns(
      loader_of([](const Texts& it, int64_t row) { return std::tuple(it.values[row], it.mask[row], it.labels[row]); }));
}

struct OwnBatch {
  at::Tensor values, mask, labels;

  void for_each_tensor(const auto& visit) {
    for (at::Tensor* tensor : {&values, &mask, &labels}) visit(*tensor);
  }
};

TEST(RanksAnyBatch, AStepFunctionTakesATypeOfOnesOwn) {
  const Texts all;
  const auto collate = [&](const std::vector<int64_t>& rows) {
    const auto part = [&](const at::Tensor& tensor) { return tensor.slice(0, rows.front(), rows.back() + 1); };
    return OwnBatch{part(all.values), part(all.mask), part(all.labels)};
  };
  const auto index = [](const Texts&, int64_t row) { return row; };
  const DataLoader loader(world(), SamplesOf<decltype(index)>{index}, {.global_batch_size = 5}, collate);
  const DataParallel model(world(), MaskedNet());
  const auto step = [&](const OwnBatch& batch) {
    const at::Tensor logits = std::get<0>(model(batch.values, batch.mask));
    return StepResult{logits, batch.labels, cross_entropy(logits, batch.labels)};
  };
  torch::optim::SGD optimizer(model.parameters(), 0.3);
  supervised_trainer(model, optimizer, [&](const OwnBatch& batch) { return step(batch).loss->mean; }).run(loader);
  const MaskedNet reference = all.trained();
  expect_same_weights(model, reference, 1e-5);

  auto evaluator = supervised_evaluator(model, step);
  evaluator.attach("own", OwnLoss());
  evaluator.attach("again", Loss(cross_entropy));
  const auto& state = evaluator.run(loader);
  EXPECT_EQ(state.samples, 11);
  for (const char* name : {"own", "again"})
    EXPECT_NEAR(state.metrics.at(name), at::cross_entropy_loss(all.logits(reference), all.labels).item<double>(), 1e-5);
}

TEST(RanksAnyBatch, PredictGoesInTheDatasetsOrderAndRestoresTheMode) {
  const Texts all;
  const DataParallel model(world(), MaskedNet());
  const DataLoader loader(world(), TensorDataset({{"values", all.values}, {"mask", all.mask}}, all.labels),
                          {.global_batch_size = 5, .shuffle = true, .drop_last = true, .workers = 2});
  const TensorTree found = predict(model, loader, [&](const Batch& batch) {
    EXPECT_FALSE(model->is_training());
    return TensorTree{{"labels", batch.targets}, {"all", model(batch.fields["values"], batch.fields["mask"])}};
  });
  EXPECT_TRUE(model->is_training());
  EXPECT_EQ(found.size(), 2U);
  EXPECT_TRUE(close(found[0], all.labels));
  EXPECT_TRUE(close(found["all.0"], all.logits(MaskedNet()).detach(), 1e-6));
}

TEST(AnyBatch, WhatCannotBeMatchedIsRefused) {
  const Texts all;
  const World alone = World::alone();
  const DataParallel model(alone, MaskedNet());
  const auto evaluate = [&](const Batch& batch) { supervised_evaluator(model).run(std::vector{batch}); };
  EXPECT_TRUE(
      throws([&] { evaluate({.fields = {{"mask", all.mask}, {"values", all.values}}}); }, {"'mask'", "by position"}));
  EXPECT_TRUE(throws([&] { evaluate({all.values}); }, {"does not take the batch's 1 tensor"}));
  EXPECT_TRUE(throws([&] { TensorDataset({all.values, all.mask[0]}, all.labels); }, {"a row for each sample"}));

  const DataLoader loader(alone, TensorDataset(all.values), {.global_batch_size = 5});
  const auto transposed = [](const Batch& batch) { return batch.inputs.t(); };
  const auto square = [](const Batch& batch) { return batch.inputs.mm(batch.inputs.t()); };
  EXPECT_TRUE(throws([&] { predict(model, loader, transposed); }, {"a row for each sample", "float32[7, 5]"}));
  EXPECT_TRUE(throws([&] { predict(model, loader, square); }, {"cannot join float32[5, 5] and float32[1, 1]"}));
}

TEST(AnyBatch, StructuredBindingsTakeTheFirstMembers) {
  const Texts all;
  Batch batch{all.values, all.labels, {all.mask}};
  auto& [inputs, targets] = batch;
  inputs = all.mask;
  EXPECT_TRUE(batch.inputs.is_same(all.mask) && targets.is_same(all.labels));
}

}  // namespace
}  // namespace lockstep::testing
