// Lockstep's side of the training benchmarks, and their floor. It prints one line of JSON for compare.py.

#include <chrono>
#include <iostream>

#include <nlohmann/json.hpp>

#include <lockstep/lockstep.h>

#include "image_models.h"

namespace {

using Clock = std::chrono::steady_clock;
using lockstep::Event;

constexpr int64_t kWarmUp = 10;
constexpr int64_t kBatchSize = 128;

struct Settings {
  std::filesystem::path data;
  std::string model = "mlp";
  int64_t steps = 300;
  bool floor = false;
};

/// Once the rank's device has done what is queued.
Clock::time_point now(const lockstep::World& world) {
  lockstep::detail::Marker(world.device()).wait();
  return Clock::now();
}

double milliseconds_per_step(const lockstep::World& world, Clock::time_point start, int64_t steps) {
  return std::chrono::duration<double, std::milli>(now(world) - start).count() / static_cast<double>(steps);
}

nlohmann::json time_training(const lockstep::World& world, const Settings& settings) {
  lockstep::DataLoader train_set(world, fashion_mnist(settings.data, "train"),
                                 {.global_batch_size = kBatchSize, .shuffle = true, .drop_last = true});
  const lockstep::DataParallel model(world, image_model(settings.model), {.channels_last = true});
  lockstep::AdamW optimizer(model, {.lr = 1e-3});
  auto trainer = lockstep::supervised_trainer(model, optimizer, lockstep::cross_entropy);
  Clock::time_point start;
  trainer.on(Event::IterationCompleted.once(kWarmUp), [&] { start = now(world); });
  trainer.run(train_set, {.max_iterations = kWarmUp + settings.steps});
  const double milliseconds = milliseconds_per_step(world, start, settings.steps);

  auto evaluator = lockstep::supervised_evaluator(model);
  evaluator.attach("loss", lockstep::Loss(lockstep::cross_entropy));
  evaluator.run(lockstep::DataLoader(world, fashion_mnist(settings.data, "t10k"), {.global_batch_size = 250}));
  return {{"ms_per_step", milliseconds}, {"test_loss", double(evaluator.state().metrics.at("loss"))}};
}

/// Forward and backward alone, on one batch of this rank's share, while the other ranks do the same.
nlohmann::json time_floor(const lockstep::World& world, const Settings& settings) {
  const lockstep::Batch batch =
      *lockstep::DataLoader(world, fashion_mnist(settings.data, "t10k"), {.global_batch_size = kBatchSize}).begin();
  torch::nn::Sequential model = image_model(settings.model);
  model->to(world.device());
  for (const at::Tensor& parameter : model->parameters()) {
    if (parameter.dim() == 4) parameter.set_data(parameter.detach().clone(at::MemoryFormat::ChannelsLast));
  }
  Clock::time_point start;
  for (int64_t step = 0; step < kWarmUp + settings.steps; ++step) {
    if (step == kWarmUp) {
      world.barrier();
      start = now(world);
    }
    model->zero_grad();
    at::cross_entropy_loss(model->forward(batch.inputs), batch.targets).backward();
  }
  return {
      {"ms_per_step", world.all_reduce(milliseconds_per_step(world, start, settings.steps), lockstep::ReduceOp::Mean)}};
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  lockstep::Flags flags("Times training steps.");
  flags.add("--data", settings.data, "Folder of Fashion-MNIST", "FASHION_MNIST_DIR");
  flags.add("--model", settings.model, "Workload", {"mlp", "cnn"});
  flags.add("--steps", settings.steps, "Timed steps, after 10 to warm up", 1);
  flags.add("--floor", settings.floor, "Time forward and backward alone");
  return lockstep::run(argc, argv, flags, [&](const lockstep::World& world) {
    const nlohmann::json result = settings.floor ? time_floor(world, settings) : time_training(world, settings);
    if (world.rank() == 0) std::cout << result << '\n';
  });
}
