// Packed samples train as they would one by one.

#include <numeric>

#include <torch/optim/sgd.h>

#include <lockstep/core/generators.h>

#include "any_device/packed_texts.h"
#include "support/sharded.h"

namespace lockstep::testing {
namespace {

at::Tensor logits_alone(const Speaker& speaker, int64_t index) {
  const at::Tensor ids = Texts::get(index).inputs;
  return speaker.forward(ids.unsqueeze(0), at::arange(ids.size(0)).unsqueeze(0))[0];
}

/// Of these texts, each run by itself.
at::Tensor loss_one_by_one(const Speaker& speaker, int64_t first, int64_t count) {
  std::vector<at::Tensor> logits, labels;
  for (int64_t index = first; index < std::min(first + count, Texts::size()); ++index) {
    logits.push_back(logits_alone(speaker, index).slice(0, 0, -1));
    labels.push_back(Texts::get(index).targets.slice(0, 1));
  }
  return at::cross_entropy_loss(at::cat(logits), at::cat(labels));
}

/// A sample's tokens are all its index.
struct Numbered {
  std::vector<int64_t> lengths;

  [[nodiscard]] int64_t size() const { return std::ssize(lengths); }
  [[nodiscard]] at::Tensor get(int64_t index) const { return at::full({lengths[index]}, index, at::kLong); }
};

/// This rank's pieces that have samples, batch by batch.
template <class Collate = PackCollate>
std::vector<std::vector<Batch>> pieces_of_lengths(const std::vector<int64_t>& lengths, DataLoaderOptions options) {
  options.tokens = lengths;
  options.upload = false;
  std::vector<std::vector<Batch>> batches;
  for (const Pieces<Batch>& pieces : DataLoader(world(), Numbered{lengths}, options, Collate()).in_pieces()) {
    batches.emplace_back();
    pieces.for_each([&](const Batch& batch) {
      if (batch.sample_count() > 0) batches.back().push_back(batch);
    });
  }
  return batches;
}

std::vector<int64_t> lengths_of_chats(int64_t count) {
  SampleRandom random(1);
  std::vector<int64_t> lengths(count);
  for (int64_t& length : lengths) length = 40 + random.below(100) + random.below(16) * random.below(16);
  return lengths;
}

TEST(PackCollate, JoinsSamplesWithTheirPositionsAndIgnoresEachFirstLabel) {
  const at::Tensor one = at::tensor({5L, 6L, 7L}), other = at::tensor({8L, 9L});
  const Batch packed = PackCollate()(std::vector<Batch>{{one, one}, {other, other}});
  EXPECT_TRUE(close(packed.inputs, at::tensor({5L, 6L, 7L, 8L, 9L}).unsqueeze(0)));
  EXPECT_TRUE(close(packed.targets, at::tensor({-100L, 6L, 7L, -100L, 9L}).unsqueeze(0)));
  EXPECT_TRUE(close(packed.fields["position_ids"], at::tensor({0L, 1L, 2L, 0L, 1L}).unsqueeze(0)));
  EXPECT_EQ(packed.packing.value_or(Packing()).lengths, (std::vector<int64_t>{3, 2}));
  EXPECT_EQ(packed.sample_count(), 2);
  EXPECT_EQ(one[0].item<int64_t>(), 5);

  const std::vector<Batch> named{{.fields = {{"input_ids", other}, {"labels", other}}}};
  EXPECT_TRUE(close(PackCollate()(named).targets, at::tensor({-100L, 9L}).unsqueeze(0)));

  const std::vector<Batch> shifted{{one, one + 1}, {other, other + 1}};
  EXPECT_TRUE(throws([&] { PackCollate()(shifted); }, {"model_shifts_targets"}));
  EXPECT_TRUE(close(PackCollate{.model_shifts_targets = false}(shifted).targets, packed.inputs + 1));
  EXPECT_TRUE(throws([&] { PackCollate()(std::vector<Batch>{{one, one[0]}}); }, {"each token", "PadCollate"}));
}

TEST(RanksPacking, TrainsAsOneProcessDoesOnEachSampleAlone) {
  const Speaker reference;
  torch::optim::SGD plain(reference.parameters(), 0.5);
  for (int64_t first = 0; first < Texts::size(); first += Texts::kBatch) {
    plain.zero_grad();
    loss_one_by_one(reference, first, Texts::kBatch).backward();
    plain.step();
  }
  for (int choice = 0; choice < 4; ++choice) {
    SCOPED_TRACE(choice);
    const bool holds_collectives = choice == 3;
    const DataParallel model(world(), [] { return Speaker(); },
                             {.holds_collectives = holds_collectives, .sharding = kShardings.at(choice % 3)});
    SGD optimizer(model, {.lr = 0.5});
    auto trainer = supervised_trainer(model, optimizer, [&](const Batch& batch) {
      if (holds_collectives) world().labelled("the model's own").barrier();
      return Speaker::loss(model(batch.inputs, batch.fields.tensor()), batch.targets);
    });
    DataLoaderOptions bounds;
    if (choice == 1) bounds.micro_batch_size = 2;
    if (choice >= 2) bounds.micro_batch_tokens = 25;
    EXPECT_EQ(trainer.run(Texts::loader(bounds)).samples, Texts::size());
    expect_same_weights(model, reference, 1e-5);
  }
}

TEST(RanksPacking, MetricsAndPredictionsAreThoseOfEachSampleAlone) {
  const Speaker reference;
  const DataParallel model(world(), Speaker());
  const DataLoader loader = Texts::loader({.micro_batch_tokens = 60});
  auto evaluator = supervised_evaluator(model);
  evaluator.attach("loss", Loss(Speaker::loss));
  EXPECT_NEAR(evaluator.run(loader).metrics.at("loss"), loss_one_by_one(reference, 0, 99).item<double>(), 1e-5);

  std::vector<at::Tensor> lasts(Texts::size());
  for (int64_t index = 0; index < Texts::size(); ++index) lasts[index] = logits_alone(reference, index)[-1];
  const auto of_last_tokens = [&](const Batch& batch) {
    std::vector<at::Tensor> rows =
        model(batch.inputs, batch.fields.tensor())[0].split_with_sizes(batch.packing.value().lengths);
    for (at::Tensor& row : rows) row = row[-1];
    return at::stack(rows);
  };
  EXPECT_TRUE(close(predict(model, loader, of_last_tokens).tensor(), at::stack(lasts), 1e-5));
}

TEST(RanksPacking, WhatWouldGoWrongIsRefusedByName) {
  const World alone = World::alone();
  const DataLoader loader = Texts::loader({}, alone);
  for (const Leak leak : {Leak::Backwards, Leak::Forwards, Leak::Convolution}) {
    SCOPED_TRACE(static_cast<int>(leak));
    const DataParallel model(alone, Speaker(leak, 0.1));
    SGD optimizer(model, {.lr = 0.5});
    const auto only_loss = [&](const Batch& batch) {
      return Speaker::loss(model(batch.inputs, batch.fields.tensor()), batch.targets);
    };
    const std::vector<std::string> refusal{"packed samples see each other", "PadCollate"};
    EXPECT_TRUE(throws([&] { supervised_trainer(model, optimizer, only_loss).run(loader); }, refusal));
    EXPECT_TRUE(throws([&] { supervised_evaluator(model).run(loader); }, refusal));
    EXPECT_TRUE(throws([&] { predict(model, loader); }, refusal));
    expect_same_weights(model, Speaker(), 0);
    EXPECT_EQ(supervised_evaluator(model).run(Texts::loader({}, alone, /*tries_model=*/false)).samples, Texts::size());
  }

  const DataParallel model(alone, Speaker());
  SGD optimizer(model, {.lr = 0.5});
  const auto bare = [](const at::Tensor& logits, const at::Tensor& /*labels*/) { return logits.square().mean(); };
  EXPECT_TRUE(throws([&] { supervised_trainer(model, optimizer, bare).run(loader); }, {"packed", "WeightedLoss"}));
  auto evaluator = supervised_evaluator(model);
  evaluator.attach("bare", Loss(bare));
  EXPECT_TRUE(throws([&] { evaluator.run(loader); }, {"packed", "WeightedLoss"}));
  // Only the batches say that they are packed.
  const DataLoader wrapped(alone, Texts(), {.global_batch_size = Texts::kBatch},
                           [](const std::vector<Batch>& samples) { return PackCollate{.positions = ""}(samples); });
  auto of_wrapped = supervised_evaluator(model);
  of_wrapped.attach("bare", Loss(bare));
  EXPECT_TRUE(throws([&] { of_wrapped.run(wrapped); }, {"packed", "WeightedLoss"}));
  Engine<Batch, at::Tensor> of_own_step(alone, [](const Batch& batch) { return batch.inputs.to(at::kFloat); });
  of_own_step.attach("bare", Loss(bare));
  EXPECT_TRUE(throws([&] { of_own_step.run(wrapped); }, {"packed", "WeightedLoss"}));
  const auto by_hand = [&] {
    Loss loss(bare);
    for (const auto& pieces : loader.in_pieces())
      pieces.for_each([&](const Batch& batch) { loss.update(batch.inputs.to(at::kFloat), batch.targets); });
  };
  EXPECT_TRUE(throws(by_hand, {"packed", "WeightedLoss"}));
  auto of_own_loss = supervised_evaluator(
      model, [&](const Batch& batch) { return bare(model(batch.inputs, batch.fields.tensor()), batch.targets); });
  EXPECT_EQ(of_own_loss.run(loader).samples, Texts::size());
  of_own_loss.attach("own", OwnLoss());
  EXPECT_TRUE(throws([&] { of_own_loss.run(loader); }, {"packed", "WeightedLoss"}));
  EXPECT_TRUE(throws([&] { predict(model, loader); }, {"a row for each sample", "8 packed samples"}));
  EXPECT_TRUE(throws([&] { DataLoader(alone, Texts(), {}, PackCollate()); }, {"packs", "'tokens'"}));
  EXPECT_TRUE(
      throws([&] { DataLoader(alone, Texts(), {.micro_batch_tokens = 9}); }, {"micro_batch_tokens", "'tokens'"}));
  EXPECT_TRUE(throws([&] { Texts::loader({.micro_batch_tokens = 0}, alone); }, {"micro_batch_tokens", "not 0"}));
}

TEST(RanksPacking, ALeakThatCouldBeRoundingOrIsHiddenIsRefusedOnceItHasGrown) {
  for (const auto& [first_spill, steps] : {std::pair(3e-5, 3), std::pair(0.0, 255)}) {
    const DataParallel model(World::alone(), Speaker(Leak::Convolution));
    model->spill = first_spill;
    SGD optimizer(model, {.lr = 0.01});
    auto trainer = supervised_trainer(model, optimizer, Speaker::loss);
    int taken = 0;
    trainer.on(Event::IterationCompleted, [&] {
      model->spill = 0.01;
      ++taken;
    });
    EXPECT_TRUE(throws([&] { trainer.run(Texts::loader({}, model.world()), {.max_epochs = 99}); }, {"see each other"}));
    EXPECT_EQ(taken, steps);
  }
}

TEST(RanksPacking, TheTrialLeavesNoTrace) {
  const auto trained = [](bool tries_model) {
    detail::seed_generators_of(world().device(), 1);
    const DataParallel model(world(), Speaker(Leak::None, 0.3));
    SGD optimizer(model, {.lr = 0.5});
    supervised_trainer(model, optimizer, Speaker::loss).run(Texts::loader({}, world(), tries_model));
    return copies_of(weights_of(model));
  };
  expect_same_tensors(trained(true), trained(false), 0);
}

TEST(RanksPacking, GivesEachRankOnePieceOfAsManyTokens) {
  const std::vector<int64_t> lengths = lengths_of_chats(int64_t{20} * 4 * world().size());
  int64_t waited_for = 0;
  for (const std::vector<Batch>& pieces : pieces_of_lengths(lengths, {.global_batch_size = 4L * world().size()})) {
    EXPECT_EQ(pieces.size(), 1);
    waited_for += world().all_reduce(pieces.at(0).inputs.numel(), ReduceOp::Max);
  }
  EXPECT_LT(waited_for * world().size(), 1.015 * std::accumulate(lengths.begin(), lengths.end(), 0.0));
}

TEST(RanksPacking, ABoundOnTokensHoldsForPackedAndPaddedPiecesAndLosesNoSample) {
  constexpr int64_t kMost = 500;
  std::vector<int64_t> lengths = lengths_of_chats(100);
  lengths[7] = 3 * kMost;
  const DataLoaderOptions options{.global_batch_size = 100, .micro_batch_size = 5, .micro_batch_tokens = kMost};
  for (const auto& batches : {pieces_of_lengths(lengths, options), pieces_of_lengths<PadCollate>(lengths, options)}) {
    const at::Tensor counts = at::zeros({100}, at::kLong);
    for (const Batch& piece : batches.at(0)) {
      EXPECT_LE(piece.sample_count(), 5);
      EXPECT_TRUE(piece.inputs.numel() <= kMost || piece.sample_count() == 1) << piece.inputs.sizes();
      const at::Tensor real = piece.packing ? piece.inputs : piece.inputs.masked_select(piece.fields.tensor());
      counts.add_(real.flatten().bincount({}, 100));
    }
    world().all_reduce(counts);
    EXPECT_TRUE(close(counts, at::tensor(lengths)));
    // The tokens would just fill 33.
    EXPECT_LT(world().all_reduce(std::ssize(batches[0])), 50);
  }
}

}  // namespace
}  // namespace lockstep::testing
