// A rank that trains on its device, while a test of whole jobs has something happen to it.

#include <unistd.h>

#include <csignal>
#include <iomanip>
#include <iostream>
#include <thread>

#include <ATen/ops/arange.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/ones.h>
#include <torch/nn/module.h>

#include <lockstep/lockstep.h>

#include "scenarios/gpu_models.h"
#include "simulated_gpu/simulated_gpu.h"

namespace {

namespace simulated = lockstep::testing::simulated;
using lockstep::World;

struct Line : torch::nn::Module {
  at::Tensor weight = register_parameter("weight", at::arange(8.0).view({4, 2}).sin());
};

/// Prints the scale and the weights' sum of squares after each step. The last row overflows in some.
void scale_gradients(const World& world) {
  constexpr int64_t kRows = 6;
  lockstep::DataParallel model(world, Line(), {.nominal_weight = kRows});
  lockstep::SGD optimizer(model, {.lr = 0.1, .momentum = 0.5});
  const lockstep::GradScaler scaler(model, {.growth_interval = 3});
  for (int step = 0; step < 30; ++step) {
    const at::Tensor all = at::arange(kRows * 4.0).add(step).cos().view({kRows, 4});
    if (step % 11 == 10) all[-1].mul_(1e4);
    const at::Tensor rows = all.tensor_split(world.size())[world.rank()].to(world.device());
    at::Tensor loss;
    {
      const lockstep::Autocast autocast(world.device(), lockstep::Precision::Float16);
      loss = at::mse_loss(rows.mm(model->weight), rows.narrow(1, 0, 2).mul(3));
    }
    model.backward(loss, rows.size(0));
    optimizer.step();
    if (world.rank() == 0) {
      std::cout << std::setprecision(9) << "step " << scaler.scale() << ' '
                << model->weight.square().sum().item<double>() << '\n';
    }
  }
}

void sleep_if(bool condition) {
  if (condition) std::this_thread::sleep_for(std::chrono::milliseconds(30));
}

struct Rows {
  bool is_slow;

  [[nodiscard]] static int64_t size() { return 120; }
  [[nodiscard]] lockstep::Batch fetch(const lockstep::BatchRequest& request) const {
    sleep_if(is_slow);
    return {at::ones({std::ssize(request.indices), 4}), at::ones({std::ssize(request.indices), 2})};
  }
};

/// Prints the timeline's verdict on a run in which `slow` is "rank" (1's forward), "loader" (every rank's) or
/// "one-loader".
void profile(const World& world, const std::string& slow) {
  const lockstep::DataParallel model(world, Line());
  lockstep::SGD optimizer(model);
  const auto forward = [&](const at::Tensor& rows) {
    sleep_if(slow == "rank" && world.rank() == 1);
    return rows.mm(model->weight);
  };
  auto trainer = lockstep::supervised_trainer(model, optimizer, lockstep::mean_squared_error, {.forward = forward});
  const auto& timeline = trainer.attach(lockstep::Timeline());
  trainer.run(lockstep::DataLoader(world, Rows{slow == "loader" || (slow == "one-loader" && world.rank() == 2)},
                                   {.global_batch_size = 3}));
  lockstep::log::info("bottleneck: ", timeline.verdict().bottleneck);
}

/// A real GPU gets products that last for a minute or more.
void occupy_gpu(const World& world) {
  if (simulated::is_active()) return simulated::queue_endless_work();
  const at::Tensor matrix = at::ones({20000, 20000}, world.device());
  for (int i = 0; i < 200; ++i) static_cast<void>(matrix.mm(matrix));
}

/// A label out of range fails an assertion on the GPU, in an engine whose loader and handlers hold GPU resources.
void train_on_a_bad_label(const World& world) {
  const at::Tensor labels = at::zeros({400}, at::kLong);
  labels[int64_t{5} * world.size() - 1] = 2;
  const lockstep::DataParallel model(world, Line());
  lockstep::AdamW optimizer(model);
  const auto forward = [&](const at::Tensor& rows) { return rows.mm(model->weight); };
  auto trainer = lockstep::supervised_trainer(model, optimizer, lockstep::cross_entropy, {.forward = forward});
  trainer.attach(lockstep::StopOnNan());
  trainer.attach(lockstep::Throughput());
  trainer.on(lockstep::Event::IterationCompleted.once(2), [] { std::cout << "looping\n"; });
  trainer.run(lockstep::DataLoader(world, lockstep::TensorDataset(at::ones({400, 4}), labels),
                                   {.global_batch_size = world.size(), .workers = 1}));
}

/// Trains until the job fails, with `misbehave` in the last rank's fifth step. Each step waits for the GPU.
void train_with(const World& world, const std::function<void()>& misbehave) {
  lockstep::DataParallel model(world, Line());
  lockstep::AdamW optimizer(model);
  for (int step = 0;; ++step) {
    if (step == 5 && world.rank() == world.size() - 1) misbehave();
    model.backward(model->weight.square().sum(), 1);
    optimizer.step();
    if (model.loss().item<double>() > 0 && step == 1 && world.rank() == 0) std::cout << "looping\n";
  }
}

}  // namespace

int main(int argc, char** argv) {
  std::string name;
  lockstep::Flags flags;
  flags.add("--case", name, "What to do");
  ModelJob job;
  job.add_to(flags);
  return lockstep::run(argc, argv, flags, [&](const World& world) {
    if (name == "train-exported") return train_exported(world, job);
    if (name == "time-exported") return time_exported(world, job);
    if (name == "scaler") return scale_gradients(world);
    if (name.starts_with("slow-")) return profile(world, name.substr(5));
    if (name == "bad-label") return train_on_a_bad_label(world);
    if (name == "place") {
      std::cout << lockstep::detail::concat("rank ", world.rank(), " is on ", world.device(), " of ", world, '\n');
      return;
    }
    if (name == "cpu-tensor") {
      return world.all_reduce(at::ones({3}, world.rank() == 0 ? world.device() : at::kCPU));
    }
    const std::map<std::string, std::function<void()>> misbehaviours{
        {"throw", [] { throw std::runtime_error("out of cheese"); }},
        {"crash", [] { kill(getpid(), SIGKILL); }},
        {"freeze", [] { kill(getpid(), SIGSTOP); }},
        {"other-size", [&] { world.all_reduce(at::ones({7}, world.device())); }},
        {"stuck-gpu", [&] { occupy_gpu(world); }},
        {"nccl-error", simulated::break_next_collective}};
    train_with(world, misbehaviours.at(name));
  });
}
