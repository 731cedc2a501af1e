// Trains a classifier on Fashion-MNIST. The same program runs alone and on any number of ranks:
//
//   train_images --data DIR
//   lockstep launch -n 4 train_images --data DIR
//   mpirun -np 4 train_images --data DIR

#include <nlohmann/json.hpp>

#include <lockstep/lockstep.h>

#include "image_models.h"

namespace {

struct Settings {
  std::filesystem::path data = "/usr/share/datasets/fashion-mnist";
  std::filesystem::path out = "runs/train_images";
  std::string model = "cnn";
  std::string optimizer = "adamw";
  std::optional<int64_t> epochs;
  std::optional<int64_t> max_iterations;
  int64_t batch_size = 128;
  std::optional<double> lr;
  std::optional<int64_t> checkpoint_every;
  bool resume = false;
  std::string log = "none";
};

std::unique_ptr<lockstep::Optimizer> make_optimizer(const lockstep::DataParallelBase& model, const Settings& settings) {
  if (settings.optimizer == "sgd") {
    return std::make_unique<lockstep::SGD>(model,
                                           lockstep::SGDOptions{.lr = settings.lr.value_or(0.01), .momentum = 0.9});
  }
  return std::make_unique<lockstep::AdamW>(model, lockstep::AdamWOptions{.lr = settings.lr.value_or(0.001)});
}

void train(const lockstep::World& world, const Settings& settings) {
  const lockstep::DataLoader train_set(world, fashion_mnist(settings.data, "train"),
                                       {.global_batch_size = settings.batch_size, .shuffle = true});
  const lockstep::DataLoader test_set(world, fashion_mnist(settings.data, "t10k"), {.global_batch_size = 250});
  const lockstep::DataParallel model(world, image_model(settings.model), {.channels_last = true});
  const auto optimizer = make_optimizer(model, settings);

  auto evaluator = lockstep::supervised_evaluator(model);
  evaluator.attach("accuracy", lockstep::Accuracy());
  evaluator.attach("loss", lockstep::Loss(lockstep::cross_entropy));
  evaluator.attach(lockstep::ProgressBar({.description = "Test"}));

  auto trainer = lockstep::supervised_trainer(model, *optimizer, lockstep::cross_entropy);
  trainer.attach(lockstep::ProgressBar());
  const auto& throughput = trainer.attach(lockstep::Throughput());
  trainer.attach(lockstep::Checkpointer({.folder = settings.out / "checkpoints",
                                         .resume = settings.resume,
                                         .every_iterations = settings.checkpoint_every,
                                         .at_end = settings.checkpoint_every || settings.resume}));
  const lockstep::Logger logger(world, {.folder = settings.out, .trackers = settings.log});
  logger.log_parameters({{"model", settings.model},
                         {"optimizer", settings.optimizer},
                         {"batch_size", settings.batch_size},
                         {"lr", optimizer->learning_rate(0)}});
  lockstep::log_training(logger, trainer, evaluator);
  int64_t evaluated_at = -1;
  const auto evaluate = [&] {
    if (std::exchange(evaluated_at, trainer.state().iteration) != trainer.state().iteration) evaluator.run(test_set);
  };
  trainer.on(lockstep::Event::EpochCompleted, evaluate);

  lockstep::log::info("Training ", settings.model, " on ", world);
  trainer.run(train_set, {.max_epochs = settings.max_iterations ? settings.epochs : settings.epochs.value_or(2),
                          .max_iterations = settings.max_iterations});
  evaluate();

  if (world.rank() != 0) return;
  const double accuracy = evaluator.state().metrics.at("accuracy");
  const nlohmann::ordered_json summary{{"world_size", world.size()},
                                       {"backend", to_string(world.backend())},
                                       {"iterations", trainer.state().iteration},
                                       {"samples_per_second", throughput.samples_per_second()},
                                       {"test_samples", evaluator.state().samples},
                                       {"test_accuracy", accuracy}};
  lockstep::save_weights(model, settings.out / "model.safetensors");
  lockstep::write_file(settings.out / "summary.json", summary.dump(2) + '\n');
  lockstep::log::info("Test accuracy ", accuracy, ". The model and its summary are in ", settings.out);
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  lockstep::Flags flags("Trains a classifier on Fashion-MNIST, on any number of ranks.");
  flags.add("--data", settings.data, "Folder of the four IDX files, gzipped or not", "FASHION_MNIST_DIR");
  flags.add("--out", settings.out, "Folder for model.safetensors, summary.json and checkpoints");
  flags.add("--model", settings.model, "Network to train", {"mlp", "cnn"});
  flags.add("--optimizer", settings.optimizer, "sgd has a momentum of 0.9", {"adamw", "sgd"});
  flags.add("--epochs", settings.epochs, "Passes over the data: 2, unless --max-iters is given", 1);
  flags.add("--max-iters", settings.max_iterations, "Stop after this many iterations", 1);
  flags.add("--batch-size", settings.batch_size, "Samples in a batch, over all ranks", 1);
  flags.add("--lr", settings.lr, "Learning rate: 0.001 for adamw, 0.01 for sgd", 0);
  flags.add("--checkpoint-every", settings.checkpoint_every, "Iterations between checkpoints", 1);
  flags.add("--resume", settings.resume, "Go on from the newest checkpoint in the --out folder");
  flags.add("--log", settings.log, "Any of tensorboard,mlflow,wandb,clearml,visdom,polyaxon,neptune,jsonl,csv");
  return lockstep::run(argc, argv, flags, [&](const lockstep::World& world) { train(world, settings); });
}
