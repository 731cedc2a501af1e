// Lockstep's side of the training benchmarks, and their floor. It prints one line of JSON for compare.py.

#include <chrono>
#include <iostream>

#include <nlohmann/json.hpp>

#include <lockstep/lockstep.h>

#include "gpt/corpus.h"
#include "gpt/model.h"
#include "image_models.h"

namespace {

using Clock = std::chrono::steady_clock;
using lockstep::Event;

constexpr int64_t kWarmUp = 10;

struct Settings {
  std::filesystem::path data;
  std::filesystem::path text;
  std::string model = "mlp";
  int64_t steps = 300;
  bool floor = false;
};

using Loader = lockstep::DataLoader<lockstep::Batch>;

template <class Module>
struct Workload {
  Module module;
  lockstep::LossFunction loss;
  Loader train_set;
  Loader test_set;
};

lockstep::DataLoaderOptions training_batches(int64_t size) {
  return {.global_batch_size = size, .shuffle = true, .drop_last = true};
}

Workload<torch::nn::Sequential> images(const lockstep::World& world, const Settings& settings) {
  return {image_model(settings.model), lockstep::cross_entropy,
          Loader(world, fashion_mnist(settings.data, "train"), training_batches(128)),
          Loader(world, fashion_mnist(settings.data, "t10k"), {.global_batch_size = 250})};
}

Workload<std::shared_ptr<gpt::Model>> text(const lockstep::World& world, const Settings& settings) {
  const gpt::Shape shape;
  const gpt::Corpus corpus = gpt::split(gpt::read_text(settings.text), shape.context);
  return {std::make_shared<gpt::Model>(shape), gpt::next_token_loss, Loader(world, corpus.train, training_batches(16)),
          Loader(world, corpus.validation, {.global_batch_size = 32})};
}

/// Once the rank's device has done what is queued.
Clock::time_point now(const lockstep::World& world) {
  lockstep::detail::Marker(world.device()).wait();
  return Clock::now();
}

double milliseconds_per_step(const lockstep::World& world, Clock::time_point start, int64_t steps) {
  return std::chrono::duration<double, std::milli>(now(world) - start).count() / static_cast<double>(steps);
}

nlohmann::json time_training(const lockstep::World& world, const Settings& settings, const auto& workload) {
  const lockstep::DataParallel model(world, workload.module, {.channels_last = true});
  lockstep::AdamW optimizer(model, {.lr = 1e-3});
  auto trainer = lockstep::supervised_trainer(model, optimizer, workload.loss);
  Clock::time_point start;
  trainer.on(Event::IterationCompleted.once(kWarmUp), [&] { start = now(world); });
  trainer.run(workload.train_set, {.max_iterations = kWarmUp + settings.steps});
  const double milliseconds = milliseconds_per_step(world, start, settings.steps);

  auto evaluator = lockstep::supervised_evaluator(model);
  evaluator.attach("loss", lockstep::Loss(workload.loss));
  evaluator.run(workload.test_set);
  return {{"ms_per_step", milliseconds}, {"test_loss", double(evaluator.state().metrics.at("loss"))}};
}

/// Forward and backward alone, on one batch of this rank's share, while the other ranks do the same.
nlohmann::json time_floor(const lockstep::World& world, const Settings& settings, const auto& workload) {
  const lockstep::Batch batch = *workload.train_set.pass(0).begin();
  auto model = workload.module;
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
    workload.loss(model->forward(batch.inputs), batch.targets).mean.backward();
  }
  return {
      {"ms_per_step", world.all_reduce(milliseconds_per_step(world, start, settings.steps), lockstep::ReduceOp::Mean)}};
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  lockstep::Flags flags("Times training steps.");
  flags.add("--data", settings.data, "Folder of Fashion-MNIST", "FASHION_MNIST_DIR");
  flags.add("--text", settings.text, "File for gpt");
  flags.add("--model", settings.model, "Workload", {"mlp", "cnn", "gpt"});
  flags.add("--steps", settings.steps, "Timed steps, after 10 to warm up", 1);
  flags.add("--floor", settings.floor, "Time forward and backward alone");
  return lockstep::run(argc, argv, flags, [&](const lockstep::World& world) {
    const auto time = [&](const auto& workload) {
      return settings.floor ? time_floor(world, settings, workload) : time_training(world, settings, workload);
    };
    const nlohmann::json result = settings.model == "gpt" ? time(text(world, settings)) : time(images(world, settings));
    if (world.rank() == 0) std::cout << result << '\n';
  });
}
