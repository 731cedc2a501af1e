#pragma once

// The flags, handlers and summary that the examples share.

#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include <nlohmann/json.hpp>

#include <lockstep/lockstep.h>

struct RunSettings {
  std::filesystem::path out;
  int64_t batch_size;
  int64_t usual_epochs;
  std::optional<int64_t> epochs;
  std::optional<int64_t> max_iterations;
  std::optional<int64_t> checkpoint_every;
  bool resume = false;
  std::string precision_name = "fp32";
  std::string sharding = "optimizer";
  bool shard_within_node = false;
  std::optional<int64_t> compare_replicas_every;
  std::string log = "none";
  bool profile = false;

  void add_to(lockstep::Flags& flags) {
    flags.add("--out", out, "Folder for model.safetensors, summary.json and checkpoints");
    flags.add("--epochs", epochs,
              "Passes over the data: " + std::to_string(usual_epochs) + ", unless --max-iters is given", 1);
    flags.add("--max-iters", max_iterations, "Stop after this many iterations", 1);
    flags.add("--batch-size", batch_size, "Samples in a batch, over all ranks", 1);
    flags.add("--checkpoint-every", checkpoint_every, "Iterations between checkpoints", 1);
    flags.add("--resume", resume, "Go on from the newest checkpoint in the --out folder");
    flags.add("--precision", precision_name, "Of matrix products and convolutions. Weights stay float32",
              {"fp32", "bf16", "fp16"});
    flags.add("--shard", sharding, "What the ranks divide among them. Each choice includes those before it",
              {"optimizer", "gradients", "parameters"});
    flags.add("--shard-within-node", shard_within_node, "Divide among each node's ranks, with replicas across nodes");
    flags.add("--compare-replicas", compare_replicas_every, "Steps between checks that no rank's weights have drifted",
              1);
    flags.add("--log", log, "Any of tensorboard,mlflow,wandb,clearml,visdom,polyaxon,jsonl,csv");
    flags.add("--profile", profile, "Say where the time goes, and write trace.json and profile.csv");
    // A longer run is the same job, and the trainer compares the ranks' limits itself.
    for (const char* name : {"--epochs", "--max-iters"}) flags.may_differ(name);
  }

  [[nodiscard]] lockstep::Precision precision() const { return lockstep::parse_precision(precision_name); }

  [[nodiscard]] lockstep::DataParallelOptions parallel(lockstep::DataParallelOptions options = {}) const {
    options.sharding = lockstep::parse_sharding(sharding);
    options.shard_within_node = shard_within_node;
    options.compare_replicas_every = compare_replicas_every;
    return options;
  }

  [[nodiscard]] lockstep::RunOptions limits() const {
    return {.max_epochs = max_iterations ? epochs : epochs.value_or(usual_epochs), .max_iterations = max_iterations};
  }

  /// The iterations of the whole run.
  [[nodiscard]] int64_t count_iterations(int64_t epoch_length) const {
    const int64_t most = max_iterations.value_or(INT64_MAX);
    const std::optional<int64_t> passes = limits().max_epochs;
    return passes && *passes <= most / epoch_length ? *passes * epoch_length : most;
  }
};

/// Trains, and evaluates after each epoch and at the end. Returns the part of summary.json that any example has.
inline nlohmann::ordered_json train_and_evaluate(const RunSettings& settings, const lockstep::RunParameters& parameters,
                                                 lockstep::SupervisedEngine& trainer,
                                                 const lockstep::DataLoader<lockstep::Batch>& train_set,
                                                 lockstep::SupervisedEngine& evaluator,
                                                 const lockstep::DataLoader<lockstep::Batch>& test_set) {
  const lockstep::World& world = trainer.world().value();
  // Unless checkpoints are asked for, only a signal saves one, so that the example can be run again in the same folder.
  trainer.attach(lockstep::Checkpointer({.folder = settings.out / "checkpoints",
                                         .resume = settings.resume,
                                         .every_iterations = settings.checkpoint_every,
                                         .at_end = settings.checkpoint_every || settings.resume}));
  const lockstep::DefaultHandlers defaults = lockstep::attach_defaults(trainer);
  if (settings.profile) {
    trainer.attach(lockstep::HandlersTimeProfiler({.csv = settings.out / "profile.csv"}));
    trainer.attach(lockstep::Timeline({.trace = settings.out / "trace.json"}));
  }
  const lockstep::Logger logger(world, {.folder = settings.out, .trackers = settings.log});
  logger.log_parameters(parameters);
  lockstep::log_training(logger, trainer, evaluator);

  int64_t evaluated_at = -1;
  const auto evaluate = [&] {
    if (std::exchange(evaluated_at, trainer.state().iteration) != trainer.state().iteration) evaluator.run(test_set);
  };
  trainer.on(lockstep::Event::EpochCompleted, "evaluate", evaluate);
  trainer.run(train_set, settings.limits());
  evaluate();

  return {{"world_size", world.size()},
          {"backend", to_string(world.backend())},
          {"device", c10::DeviceTypeName(world.device().type(), /*lower_case=*/true)},
          {"precision", settings.precision_name},
          {"iterations", trainer.state().iteration},
          {"samples_per_second", defaults.throughput.samples_per_second()}};
}
