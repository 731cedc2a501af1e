// What a training step may ask of the host and of the streams. Its results are checked in any_device/.

#include <ATen/ops/dropout.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <lockstep/lockstep.h>

#include "gpu/gpu_testing.h"
#include "support/models.h"

namespace lockstep::testing {
namespace {

DataLoader<Batch> labelled_rows() {
  const at::Tensor labels = seeded({48}, 2).add(1).mul(1.49).to(at::kLong);
  return {world(), TensorDataset(seeded({48, Net::kInputs}, 1), labels), {.global_batch_size = 4, .shuffle = true}};
}

TEST(GpuStep, TheHostNeverWaitsInASteadyState) {
  SKIP_UNLESS_SIMULATED();
  if (world().backend() != Backend::Nccl) GTEST_SKIP() << "the other back ends go through the host";
  for (const bool with_adamw : {true, false}) {
    const DataParallel model(world(), Net(), {.bucket_bytes = 512, .compression = Precision::BFloat16});
    const auto optimizer = with_adamw
                               ? std::unique_ptr<Optimizer>(std::make_unique<AdamW>(model))
                               : std::make_unique<SGD>(model, SGDOptions{.lr = 0.1, .momentum = 0.9, .dampening = 0.1});
    // The first step must count, since the host waits until one has. Later ones overflow.
    const GradScalerOptions scaler{.initial_scale = 1, .growth_factor = 64, .growth_interval = 1};
    auto trainer = supervised_trainer(
        model, *optimizer, cross_entropy,
        {.accumulation_steps = 2, .max_grad_norm = 0.1, .precision = Precision::Float16, .scaler = scaler});
    trainer.attach(Throughput());
    trainer.attach(Timeline());
    trainer.attach("accuracy", Accuracy());
    int64_t waits = 0;
    trainer.on(Event::IterationCompleted.once(2), [&] { waits = simulated::host_waits(); });
    trainer.on(Event::IterationCompleted.once(12), [&] { waits = simulated::host_waits() - waits; });
    EXPECT_EQ(trainer.run(labelled_rows()).iteration, 12);
    EXPECT_EQ(waits, 0);
    EXPECT_FALSE(close(model->first, Net().first, 1e-4));
  }
}

TEST(GpuStep, BucketsWaitForGradientsFromEveryStream) {
  // Every parameter is used, so the buckets leave during backward.
  const auto make = [] {
    return module_of({{"first", seeded({7, 20}, 1)}, {"second", seeded({20, 20}, 2)}, {"third", seeded({20, 20}, 3)}});
  };
  const auto loss_of = [](const std::vector<at::Tensor>& weights, const at::Tensor& rows,
                          const std::function<void()>& between) {
    const at::Tensor hidden = rows.mm(weights[0]).tanh().mm(weights[1]).tanh();
    between();
    return mean_square(hidden.mm(weights[2]));
  };
  const at::Tensor inputs = seeded({5, 7}, 4);
  const auto reference = make();
  loss_of(reference->parameters(), inputs, [] {}).backward();

  for (const int64_t bucket_bytes : {512, 1 << 20}) {
    DataParallel model(world(), make(), {.bucket_bytes = bucket_bytes});
    const at::Tensor rows = on_device(inputs);
    std::optional<detail::OnSideStream> early_layers(std::in_place, world().device(), detail::SideStream::Upload);
    const at::Tensor loss = loss_of(model.parameters(), rows, [&] { early_layers.reset(); });
    keep_gpu_busy(10);
    model.backward(loss, 1);
    expect_same_gradients(model, reference, 1e-4);
  }
}

/// These load NVRTC and its builtins by name.
TEST(GpuStep, KernelsThatCompileAtRunTimeWork) {
  if (simulated::is_active()) GTEST_SKIP() << "it needs CUDA's kernels";
  const at::Tensor values = seeded({2, 4, 64, 64}, 1).add(2);
  EXPECT_TRUE(close(on_device(values).lgamma(), values.lgamma(), 1e-5));
  const at::Tensor states = on_device(values.to(at::kBFloat16));
  EXPECT_TRUE(close(at::scaled_dot_product_attention(states, states, states).to(at::kFloat),
                    at::scaled_dot_product_attention(values, values, values), 0.1));
}

TEST(GpuStep, AResumedRunDrawsTheSameDropout) {
  const TemporaryFolder folder;
  const auto train = [&](const std::string& name, int64_t iterations, uint64_t seed) {
    const DataParallel model(world(), Net(), kSmallBuckets);
    AdamW optimizer(model, {.lr = 0.01});
    const auto forward = [&](const at::Tensor& inputs) { return model(at::dropout(inputs, 0.5, true)); };
    auto trainer = supervised_trainer(model, optimizer, cross_entropy, {.forward = forward});
    trainer.attach(Checkpointer({.folder = folder / name, .resume = true}));
    const DataLoader loader = labelled_rows();
    const uint64_t usual = world().seed();
    world().set_seed(seed);
    trainer.run(loader, {.max_iterations = iterations});
    world().set_seed(usual);
    return model->second.detach().cpu();
  };
  const at::Tensor whole = train("whole", 8, 1);
  train("parts", 3, 1);
  EXPECT_TRUE(close(train("parts", 8, 2), whole));
  EXPECT_FALSE(close(train("other", 8, 2), whole));
}

}  // namespace
}  // namespace lockstep::testing
