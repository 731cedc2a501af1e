// A small training job with shuffling, dropout and prefetching, for tests that kill and resume it. Each rank appends
// "ITERATION SAMPLE..." lines to a file. tests/fixtures holds checkpoints of it, so its model and data must not change.

#include <unistd.h>

#include <csignal>
#include <fstream>
#include <iostream>
#include <thread>

#include <torch/nn/module.h>
#include <torch/optim/adam.h>

#include <lockstep/lockstep.h>

#include "rms_prop.h"

namespace {

using lockstep::Event;
using lockstep::detail::concat;

struct Settings {
  std::filesystem::path out;
  std::string optimizer = "sharded";
  std::string sharding = "optimizer";
  double dropout = 0.2;
  int64_t epochs = 3;
  int64_t checkpoint_every = 4;
  std::optional<int64_t> max_iterations;
  std::optional<int64_t> crash_at;
  double pause = 0;
  std::filesystem::path hurry;
  std::filesystem::path frozen;
  std::string log = "none";
  int64_t ballast = 0;
  bool per_rank = false;
  bool resume = false;
};

struct Model : torch::nn::Module {
  at::Tensor hidden = register_parameter("hidden", at::linspace(-3, 40, 66).sin().view({6, 11}));
  at::Tensor head = register_parameter("head", at::linspace(-2, 70, 33).cos().view({11, 3}));
  at::Tensor batches = register_buffer("batches", at::zeros({}, at::kLong));
  double dropout = 0;

  at::Tensor forward(const at::Tensor& inputs) const {
    batches.add_(1);
    return at::dropout(inputs.slice(1, 1).matmul(hidden).tanh(), dropout, true).matmul(head);
  }
};

/// Each sample's first input is its index.
struct Samples {
  [[nodiscard]] static int64_t size() { return 58; }
  [[nodiscard]] static lockstep::Batch get(int64_t index, lockstep::SampleRandom& random) {
    const at::Tensor features = at::arange(1, 7).mul(index).sin().add(random.uniform() / 10);
    return {at::cat({at::full({1}, index, at::kFloat), features}), at::full({}, index % 3)};
  }
};

/// Makes a save take long enough to be interrupted.
struct Ballast {
  at::Tensor bytes;

  [[nodiscard]] lockstep::StateDict state_dict() const { return lockstep::StateDict({.tensors = {{"bytes", bytes}}}); }
  void load_state_dict(const lockstep::StateDict& state) { bytes = state.get<at::Tensor>("bytes"); }
  void merge_state_dict(const lockstep::StateDict& state) { bytes = bytes.maximum(state.get<at::Tensor>("bytes")); }
};

std::shared_ptr<Model> make_model(const std::filesystem::path& frozen) {
  auto model = std::make_shared<Model>();
  if (frozen.empty()) return model;
  lockstep::load_weights(model, frozen, {.strict = false});
  model->hidden.requires_grad_(false);
  model->register_parameter("tied", model->head);
  return model;
}

void train(const lockstep::World& world, const Settings& settings) {
  const lockstep::DataParallel model(world, make_model(settings.frozen),
                                     {.sharding = lockstep::parse_sharding(settings.sharding)});
  model->dropout = settings.dropout;
  torch::optim::Adam adam(
      {torch::optim::OptimizerParamGroup({model->hidden}), torch::optim::OptimizerParamGroup({model->head})}, 0.01);
  std::unique_ptr<lockstep::Optimizer> optimizer;
  if (settings.optimizer == "torch") optimizer = std::make_unique<lockstep::TorchOptimizer>(model, adam);
  if (settings.optimizer == "sharded")
    optimizer = std::make_unique<lockstep::AdamW>(model, lockstep::AdamWOptions{.lr = 0.01});
  if (settings.optimizer == "rms_prop") optimizer = std::make_unique<lockstep::ShardedOptimizer<RmsProp>>(model);
  if (settings.optimizer == "muon") {
    optimizer = std::make_unique<lockstep::Muon>(model, std::vector{model->hidden}, lockstep::MuonOptions{.lr = 0.02},
                                                 lockstep::AdamWOptions{.lr = 0.01});
  }

  lockstep::prepare_folder(settings.out);
  std::ofstream seen(settings.out / concat("samples-", world.rank(), ".txt"), std::ios::app);
  Ballast ballast{at::zeros({settings.ballast}, at::kByte)};
  auto trainer = lockstep::supervised_trainer(model, *optimizer, lockstep::cross_entropy);
  trainer.track("ballast", ballast, settings.per_rank ? lockstep::per_rank : lockstep::Tracking::Shared);
  trainer.attach("accuracy", lockstep::Accuracy());
  trainer.attach(lockstep::Checkpointer({.folder = settings.out / "checkpoints",
                                         .resume = settings.resume,
                                         .every_iterations = settings.checkpoint_every}));
  trainer.on(Event::Started, [&] {
    std::cout << concat("rank ", world.rank(), " is process ", getpid(), " from iteration ", trainer.state().iteration,
                        '\n');
  });
  trainer.on(Event::IterationCompleted, [&] {
    const at::Tensor indices = (world.exact() ? at::empty({0}) : trainer.batch().inputs.select(1, 0)).to(at::kLong);
    seen << concat(trainer.state().iteration, ' ',
                   lockstep::detail::join(std::span(indices.data_ptr<int64_t>(), indices.numel()), " "), '\n')
         << std::flush;
    for (size_t group = 0; group < optimizer->group_count(); ++group) {
      optimizer->set_learning_rate(group, optimizer->learning_rate(group) * (group == 0 ? 0.999 : 0.99));
    }
    if (!exists(settings.hurry)) std::this_thread::sleep_for(lockstep::Seconds(settings.pause));
  });
  std::optional<lockstep::Logger> logger;
  if (settings.log != "none") {
    logger.emplace(world, lockstep::LoggerOptions{.folder = settings.out, .trackers = settings.log});
    logger->attach_to(trainer);
    trainer.on(Event::IterationCompleted,
               [&] { logger->log_scalar("loss", trainer.output().loss.item<double>(), trainer.state().iteration); });
  }
  if (settings.crash_at && world.rank() == 1) {
    trainer.on(Event::IterationStarted.once(*settings.crash_at), [&] {
      if (std::filesystem::create_directory(settings.out / "crashed")) kill(getpid(), SIGKILL);
    });
  }

  trainer.run(lockstep::DataLoader(world, Samples(), {.global_batch_size = 6, .shuffle = true, .workers = 2}),
              {.max_epochs = settings.epochs, .max_iterations = settings.max_iterations});
  if (world.rank() != 0) return;
  lockstep::save_weights(model, settings.out / "model.safetensors");
  lockstep::write_file(settings.out / "accuracy.txt", concat(double(trainer.state().metrics.at("accuracy"))));
  std::cout << "rank 0 has finished\n";
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  lockstep::Flags flags;
  flags.add("--out", settings.out, "");
  flags.add("--optimizer", settings.optimizer, "", {"sharded", "torch", "rms_prop", "muon"});
  flags.add("--shard", settings.sharding, "");
  flags.add("--per-rank", settings.per_rank, "Each rank saves its own ballast");
  flags.add("--dropout", settings.dropout, "");
  flags.add("--epochs", settings.epochs, "");
  flags.add("--checkpoint-every", settings.checkpoint_every, "");
  flags.add("--max-iters", settings.max_iterations, "");
  flags.add("--crash-at", settings.crash_at, "The iteration in which rank 1 dies, the first time only");
  flags.add("--pause", settings.pause, "Seconds for each iteration");
  flags.add("--hurry", settings.hurry, "There is no pause once this file exists");
  flags.add("--frozen", settings.frozen, "Freezes 'hidden' as this file has it, and ties the head");
  flags.add("--log", settings.log, "");
  flags.add("--ballast", settings.ballast, "Extra bytes in each checkpoint");
  flags.add("--resume", settings.resume, "");
  return lockstep::run(argc, argv, flags, [&](const lockstep::World& world) { train(world, settings); });
}
