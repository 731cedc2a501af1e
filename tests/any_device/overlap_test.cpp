// Parameters that travel behind the next forward pass.

#include <ranges>
#include <thread>

#include <lockstep/distributed/collectives/executor.h>
#include <lockstep/lockstep.h>
#include <lockstep/torch_internals/deferred_tensor.h>

#include "rms_prop.h"
#include "support/models.h"

namespace lockstep::testing {
namespace {

constexpr DataParallelOptions kOverlapped{.bucket_bytes = 512, .overlap_parameters = true};

std::unique_ptr<Optimizer> optimizer_of_kind(std::string_view kind, const DataParallel<Net>& model) {
  if (kind == "muon") return std::make_unique<Muon>(model, std::vector{model->second});
  if (kind == "rule") return std::make_unique<ShardedOptimizer<RmsProp>>(model);
  return std::make_unique<AdamW>(model, AdamWOptions{.lr = 0.01});
}

/// All that a run with every kind of reader leaves, by name.
TensorMap traces_of_run(std::string_view kind, const DataParallelOptions& options) {
  const TemporaryFolder folder;
  const DataParallel model(world(), Net(), options);
  const auto optimizer = optimizer_of_kind(kind, model);
  auto trainer = supervised_trainer(model, *optimizer, cross_entropy, {.accumulation_steps = 2, .max_grad_norm = 0.5});
  TensorMap traces;
  const auto keep = [&](const std::string& when, const TensorMap& tensors) {
    for (const auto& [name, tensor] : tensors) traces[detail::concat(when, ' ', name)] = tensor.clone();
  };
  trainer.on(Event::IterationCompleted.once(2), on_rank_zero, [&] {
    save_weights(model.module(), folder / "early");
    keep("saved", load_safetensors(folder / "early").tensors);
  });
  trainer.on(Event::IterationCompleted.once(4),
             [&] { keep("gathered", {{"", world().all_gather(model->heads[0]).back()}}); });
  trainer.on(Event::IterationCompleted.once(6), [&] { model->heads[0].detach().clamp_(-0.2, 0.2); });
  WeightAverage& average = trainer.attach(WeightAverage(model));
  trainer.attach("accuracy", Accuracy());
  trainer.attach(Checkpointer({.folder = folder / "checkpoints", .every_iterations = 8, .at_end = false}));
  // The last batch leaves some ranks without rows, so they skip the forward pass.
  const DataLoader loader(world(), TensorDataset(seeded({19, Net::kInputs}, 1), at::arange(19).remainder(3)),
                          {.global_batch_size = 6});
  trainer.run(loader, {.max_epochs = 3});
  keep("final", weights_of(model));
  const auto swap = average.swap_in();
  keep("average", weights_of(model));
  if (world().rank() == 0)
    keep("checkpoint",
         load_safetensors(folder / "checkpoints/checkpoint-000001-iteration-8/model.safetensors").tensors);
  return traces;
}

TEST(RanksOverlap, ChangesNoBitThatAnyReaderSees) {
  for (const char* kind : {"adamw", "rule", "muon"}) {
    const TensorMap expected = traces_of_run(kind, kSmallBuckets);
    const TensorMap traces = traces_of_run(kind, kOverlapped);
    ASSERT_EQ(traces.size(), expected.size());
    for (const auto& [name, tensor] : traces) EXPECT_TRUE(close(tensor, expected.at(name))) << kind << ": " << name;
  }
}

/// Sets every element to 1. On the last rank, it first waits for a file.
struct HeldBackRule {
  std::filesystem::path release;
  double lr = 0;

  std::vector<RuleOption> options() { return {{"lr", &lr}}; }
  static std::vector<std::string> state_names() { return {}; }
  void update(const ParameterSlice& slice) const {
    while (world().rank() == last_rank() && !exists(release)) std::this_thread::sleep_for(Seconds(0.02));
    slice.parameter.fill_(1);
  }
};

TEST(RanksOverlap, TheStepReturnsBeforeTheParametersHaveComeAndOperatorsWaitForThem) {
  if (world().size() == 1) GTEST_SKIP();
  const TemporaryFolder folder;
  const std::filesystem::path release = world().broadcast((folder / "release").string());
  DataParallel model(world(), module_of({{"weight", at::zeros({4096})}}), kOverlapped);
  const at::Tensor weight = model.parameters().front();
  const at::Tensor view = weight.detach().view({64, 64});
  ShardedOptimizer<HeldBackRule> optimizer(model, {release});
  model.backward(weight.sum(), 1);
  optimizer.step();
  if (world().rank() == 0) write_file(release, "");
  EXPECT_EQ(at::cat({view, view}).sum().item<int>(), 2 * 4096);
  world().barrier();
}

struct LostInTransit final : detail::DeferredStorage {
  explicit LostInTransit(const at::Tensor& place) : DeferredStorage(detail::TensorLayout::of(place), place.device()) {
    point_into(place, 0);
  }
  void hold() override { throw Error("rank 1 died"); }
  void release() noexcept override {}
  [[nodiscard]] bool is_resident() const override { return true; }
};

TEST(Overlap, ValuesThatNeverComeAreNeitherUsedNorSaved) {
  const TemporaryFolder folder;
  const at::Tensor weight = detail::deferred_tensor(c10::make_intrusive<LostInTransit>(at::zeros({3})));
  EXPECT_TRUE(throws([&] { static_cast<void>(weight.sum()); }, {"rank 1 died"}));
  EXPECT_TRUE(throws([&] { static_cast<void>(weight.detach().const_data_ptr()); }, {"rank 1 died"}));
  EXPECT_TRUE(throws([&] { save_safetensors(folder / "torn", {{{"weight", weight}}}); }, {"rank 1 died"}));
  EXPECT_FALSE(exists(folder / "torn"));
}

TEST(Overlap, ABlockingCallOvertakesOnlyWhenItIsLet) {
  detail::Executor executor;
  const int group = 0;
  const int other_group = 0;
  std::string order;
  auto traffic = executor.submit([&] {
    order += 'a';
    while (!executor.is_awaited_by(&group)) std::this_thread::yield();
    EXPECT_FALSE(executor.is_awaited_by(&other_group));
    executor.give_way();
    std::this_thread::sleep_for(Seconds(0.02));
    order += 'c';
  });
  executor.run([&] { order += 'b'; }, &group);
  executor.run([&] { order += 'd'; }, &group);
  traffic.get();
  EXPECT_EQ(order, "abcd");
}

}  // namespace
}  // namespace lockstep::testing
