// Trains a classifier on Fashion-MNIST. The same program runs alone and on any number of ranks, on CPUs or GPUs:
//
//   train_images --data DIR
//   lockstep launch -n 4 train_images --data DIR
//   mpirun -np 4 train_images --data DIR

#include <iostream>

#include <lockstep/lockstep.h>

#include "image_models.h"
#include "run_settings.h"

namespace {

struct Settings {
  RunSettings run{.out = "runs/train_images", .batch_size = 128, .usual_epochs = 2};
  std::filesystem::path data = "/usr/share/datasets/fashion-mnist";
  std::string model = "cnn";
  std::string optimizer = "adamw";
  std::optional<double> lr;
  std::optional<int64_t> benchmark_dataflow;
};

std::unique_ptr<lockstep::Optimizer> make_optimizer(const lockstep::DataParallelBase& model, const Settings& settings) {
  if (settings.optimizer == "sgd") {
    return std::make_unique<lockstep::SGD>(model,
                                           lockstep::SGDOptions{.lr = settings.lr.value_or(0.01), .momentum = 0.9});
  }
  return std::make_unique<lockstep::AdamW>(model, lockstep::AdamWOptions{.lr = settings.lr.value_or(0.001)});
}

lockstep::DataLoader<lockstep::Batch> training_data(const lockstep::World& world, const Settings& settings) {
  return {
      world, fashion_mnist(settings.data, "train"), {.global_batch_size = settings.run.batch_size, .shuffle = true}};
}

void benchmark_dataflow(const lockstep::World& world, const Settings& settings, int64_t iterations) {
  if (world.rank() == 0) lockstep::prepare_folder(settings.run.out);
  lockstep::DataflowBenchmark benchmark(world,
                                        {.iterations = iterations, .compare_pageable = !world.device().is_cpu()});
  const lockstep::DataflowReport& report = benchmark.run(training_data(world, settings));
  if (world.rank() != 0) return;
  std::cout << report.table() << '\n';
  lockstep::write_file(settings.run.out / "dataflow.json", report.json());
}

void train(const lockstep::World& world, const Settings& settings) {
  const RunSettings& run = settings.run;
  const lockstep::DataLoader train_set = training_data(world, settings);
  const lockstep::DataLoader test_set(world, fashion_mnist(settings.data, "t10k"), {.global_batch_size = 250});
  const lockstep::DataParallel model(world, image_model(settings.model), run.parallel({.channels_last = true}));
  const auto optimizer = make_optimizer(model, settings);
  auto trainer =
      lockstep::supervised_trainer(model, *optimizer, lockstep::cross_entropy, {.precision = run.precision()});

  auto evaluator = lockstep::supervised_evaluator(model, {.precision = run.precision()});
  evaluator.attach("accuracy", lockstep::Accuracy());
  evaluator.attach("loss", lockstep::Loss(lockstep::cross_entropy));
  evaluator.attach(lockstep::ProgressBar({.description = "Test"}));

  lockstep::log::info("Training ", settings.model, " on ", world);
  const lockstep::RunParameters parameters{{"model", settings.model},
                                           {"optimizer", settings.optimizer},
                                           {"batch_size", run.batch_size},
                                           {"lr", optimizer->learning_rate(0)}};
  nlohmann::ordered_json summary = train_and_evaluate(run, parameters, trainer, train_set, evaluator, test_set);

  if (world.rank() != 0) return;
  const double accuracy = evaluator.state().metrics.at("accuracy");
  summary["test_samples"] = evaluator.state().samples;
  summary["test_accuracy"] = accuracy;
  lockstep::save_weights(model, run.out / "model.safetensors");
  lockstep::write_file(run.out / "summary.json", summary.dump(2) + '\n');
  lockstep::log::info("Test accuracy ", accuracy, ". The model and its summary are in ", run.out);
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  lockstep::Flags flags("Trains a classifier on Fashion-MNIST, on any number of ranks.");
  flags.add("--data", settings.data, "Folder of the four IDX files, gzipped or not", "FASHION_MNIST_DIR");
  flags.add("--model", settings.model, "Network to train", {"mlp", "cnn"});
  flags.add("--optimizer", settings.optimizer, "sgd has a momentum of 0.9", {"adamw", "sgd"});
  flags.add("--lr", settings.lr, "Learning rate: 0.001 for adamw, 0.01 for sgd", 0);
  settings.run.add_to(flags);
  flags.add("--benchmark-dataflow", settings.benchmark_dataflow,
            "Instead of training, time loading and uploading this many batches", 1);
  return lockstep::run(argc, argv, flags, [&](const lockstep::World& world) {
    if (settings.benchmark_dataflow) return benchmark_dataflow(world, settings, *settings.benchmark_dataflow);
    train(world, settings);
  });
}
