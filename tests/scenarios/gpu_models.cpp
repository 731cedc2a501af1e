#include <chrono>
#include <iostream>

#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <lockstep/core/generators.h>
#include <lockstep/lockstep.h>

#include "scenarios/gpu_models.h"

namespace {

using Exported = lockstep::DataParallel<lockstep::ExportedModel>;
using lockstep::Event;

lockstep::SupervisedEngine trainer_for(const Exported& model, lockstep::Optimizer& optimizer, const ModelJob& job) {
  const lockstep::TrainerOptions options{.precision = lockstep::parse_precision(job.precision),
                                         .keeps_predictions = false};
  return model->returns_loss() ? lockstep::supervised_trainer(model, optimizer, lockstep::kOwnLoss, options)
                               : lockstep::supervised_trainer(model, optimizer, lockstep::cross_entropy, options);
}

void start_trace(at::Device device) {
  using torch::autograd::profiler::ActivityType;
  const torch::autograd::profiler::ProfilerConfig config(torch::autograd::profiler::ProfilerState::KINETO);
  const auto activities =
      device.is_cuda() ? std::set{ActivityType::CPU, ActivityType::CUDA} : std::set{ActivityType::CPU};
  torch::autograd::profiler::prepareProfiler(config, activities);
  torch::autograd::profiler::enableProfiler(config, activities);
}

}  // namespace

void ModelJob::add_to(lockstep::Flags& flags) {
  flags.add("--model", model, "A .pt2 file");
  flags.add("--data", data, "A safetensors file of its inputs and labels");
  flags.add("--out", out, "The file to write");
  flags.add("--precision", precision, "Of the forward pass", {"fp32", "bf16"});
  flags.add("--batch-size", batch_size, "Over all ranks", 1);
  flags.add("--steps", steps, "To warm up, and then as many to time", 1);
  flags.add("--lr", lr, "The learning rate", 0);
  flags.add("--recompute", recompute, "Each block");
}

void train_exported(const lockstep::World& world, const ModelJob& job) {
  const Exported model(world, lockstep::ExportedModel(job.model, {.recompute = job.recompute}));
  lockstep::SGD optimizer(model, {.lr = job.lr, .momentum = 0.9});
  auto trainer = trainer_for(model, optimizer, job);
  std::vector<at::Tensor> losses;
  trainer.on(Event::IterationStarted, [&] { lockstep::detail::seed_generator(world.device(), losses.size()); });
  trainer.on(Event::IterationCompleted, [&] { losses.push_back(model.loss().to(at::kFloat).clone()); });
  trainer.run(lockstep::DataLoader(world, lockstep::TensorDataset(lockstep::load_safetensors(job.data).tensors),
                                   {.global_batch_size = job.batch_size}));
  lockstep::TensorMap results = lockstep::weights_of(model);
  results["losses"] = at::stack(losses);
  lockstep::save_safetensors(job.out, {.tensors = results});
}

void time_exported(const lockstep::World& world, const ModelJob& job) {
  const Exported model(world, lockstep::ExportedModel(job.model, {.recompute = job.recompute}),
                       {.channels_last = true});
  lockstep::AdamW optimizer(model, {.lr = job.lr});
  auto trainer = trainer_for(model, optimizer, job);

  // One epoch, since the host waits at the end of each.
  const int64_t last = 2 * job.steps + 1;
  lockstep::TensorMap samples = lockstep::load_safetensors(job.data).tensors;
  for (auto& [name, rows] : samples)
    rows = rows.index_select(0, at::arange(last * job.batch_size).remainder(rows.size(0)));

  const c10::Device device = world.device();
  c10::DeviceAllocator& allocator = *c10::getDeviceAllocator(device.type());
  const auto when_idle = [&] {
    lockstep::detail::StreamEvent(device).wait();
    return std::chrono::steady_clock::now();
  };
  std::chrono::steady_clock::time_point start;
  trainer.on(Event::IterationCompleted.once(job.steps), [&] {
    start = when_idle();
    allocator.resetPeakStats(device.index());
  });
  trainer.on(Event::IterationCompleted.once(2 * job.steps), [&] {
    const double seconds = lockstep::Seconds(when_idle() - start).count() / static_cast<double>(job.steps);
    const int64_t peak = allocator.getDeviceStats(device.index()).active_bytes.front().peak;
    std::cout << "seconds " << seconds << ", peak " << peak << ", loss " << model.loss().item<double>() << '\n';
    start_trace(device);
  });
  trainer.on(Event::IterationCompleted.once(last), [&] {
    when_idle();
    torch::autograd::profiler::disableProfiler()->save(job.out);
  });
  trainer.run(lockstep::DataLoader(world, lockstep::TensorDataset(samples),
                                   {.global_batch_size = job.batch_size, .workers = 2}));
}
