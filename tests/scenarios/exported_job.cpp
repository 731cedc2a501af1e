// Calls or trains an exported model on the tensors of a file, for the tests in tests/models to compare with Python.

#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/view_as_real.h>
#include <torch/optim/sgd.h>

#include <lockstep/lockstep.h>

#include "simulated_gpu/simulated_gpu.h"
#include "support/watched_calls.h"

namespace {

using lockstep::ExportedModel;
using lockstep::TensorMap;
using lockstep::TensorTree;
using Model = lockstep::DataParallel<ExportedModel>;

struct Settings {
  std::filesystem::path model;
  std::filesystem::path data;
  std::filesystem::path out;
  std::filesystem::path weights;
  std::string batch_norm = "per-rank";
  std::string precision = "fp32";
  std::optional<int64_t> batch_size;
  std::optional<int64_t> micro_batch_size;
  std::optional<int64_t> micro_batch_tokens;
  std::optional<int64_t> max_iterations;
  int64_t accumulate = 1;
  double lr = 0.1;
  std::string sharding = "optimizer";
  bool recompute = false;
  bool as_written = false;
  bool by_rows = false;
  bool eval = false;
  bool channels_last = false;
  bool checkpoints = false;
  std::string optimizer = "sgd";
  std::optional<double> clip;
  int64_t bucket_bytes = lockstep::DataParallelOptions().bucket_bytes;
  bool overlap_parameters = false;
  bool shard_within_node = false;
  bool no_predictions = false;
  bool only_loss = false;
  bool watch = false;
};

/// Nests tensors by their dotted names, in which a number is a position.
TensorTree nested(const TensorMap& tensors) {
  std::map<std::string, TensorMap> groups;
  for (const auto& [name, tensor] : tensors) {
    if (name.empty()) return tensor;
    const size_t dot = std::min(name.find('.'), name.size());
    groups[name.substr(0, dot)][name.substr(std::min(dot + 1, name.size()))] = tensor;
  }
  TensorTree tree;
  for (const auto& [name, group] : groups) tree.add(lockstep::detail::parse_integer(name) ? "" : name, nested(group));
  return tree;
}

/// One forward pass, and the backward pass of a sum in which each element has a weight of its own.
TensorMap call(Model& model, const Settings& settings) {
  TensorTree inputs = nested(lockstep::load_safetensors(settings.data).tensors);
  inputs.for_each_tensor([&](at::Tensor& tensor) { tensor = lockstep::upload(tensor, model.world().device()); });
  if (settings.eval) model.eval();
  at::manual_seed(0);
  std::optional<lockstep::Autocast> autocast(std::in_place, model.world().device(),
                                             lockstep::parse_precision(settings.precision));
  const TensorTree outputs =
      settings.only_loss ? TensorTree({{"loss", model->only_loss().run(inputs).loss}}) : model(inputs);
  autocast.reset();

  TensorMap found;
  at::Tensor sum;
  for (const auto& [name, output] : outputs.leaves()) {
    const at::Tensor real = output.is_complex() ? at::view_as_real(output) : output;
    found["output." + name] = real;
    if (!real.requires_grad()) continue;
    const at::Tensor term = real.flatten().mul(at::arange(real.numel(), real.options().dtype(at::kFloat)).cos()).sum();
    sum = sum.defined() ? sum.add(term) : term;
  }
  if (sum.defined()) model.backward(sum, 1);
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (parameter.grad().defined()) found["gradient." + name] = parameter.grad();
  }
  for (const auto& [name, buffer] : model.named_buffers()) found["buffer." + name] = buffer;
  for (const auto& [name, input] : inputs.leaves()) found["input." + name] = input;
  return found;
}

/// Of tensors that have positions in the place of names, the last is the targets.
lockstep::TensorDataset dataset_of(const TensorMap& tensors) {
  return lockstep::TensorDataset(tensors.contains("0") ? nested(tensors) : TensorTree(tensors));
}

/// The rows of a file, each cut to its length.
struct Sequences {
  TensorMap tensors;

  [[nodiscard]] int64_t size() const { return tensors.at("lengths").size(0); }
  [[nodiscard]] int64_t length(int64_t row) const { return tensors.at("lengths")[row].item<int64_t>(); }
  [[nodiscard]] lockstep::Batch get(int64_t row) const {
    return {tensors.at("input_ids")[row].slice(0, 0, length(row)), tensors.at("labels")[row].slice(0, 0, length(row))};
  }
};

/// Samples that come with their "lengths" are packed.
lockstep::DataLoader<lockstep::Batch> loader_of(const lockstep::World& world, const Settings& settings) {
  const TensorMap tensors = lockstep::load_safetensors(settings.data).tensors;
  lockstep::DataLoaderOptions options{.global_batch_size = *settings.batch_size,
                                      .micro_batch_size = settings.micro_batch_size,
                                      .micro_batch_tokens = settings.micro_batch_tokens};
  if (!tensors.contains("lengths")) return {world, dataset_of(tensors), options};
  const Sequences sequences{tensors};
  for (int64_t row = 0; row < sequences.size(); ++row) options.tokens.push_back(sequences.length(row));
  return {world, sequences, options, lockstep::PackCollate()};
}

/// An epoch in order, and then the predictions and the loss in evaluation mode.
TensorMap train(const Model& model, const Settings& settings) {
  const lockstep::DataLoader loader = loader_of(model.world(), settings);
  torch::optim::SGD libtorchs(model.parameters(), torch::optim::SGDOptions(settings.lr).momentum(0.9));
  const auto chosen = [&]() -> std::unique_ptr<lockstep::Optimizer> {
    if (settings.optimizer == "torch") return std::make_unique<lockstep::TorchOptimizer>(model, libtorchs);
    if (settings.optimizer == "adamw")
      return std::make_unique<lockstep::AdamW>(model, lockstep::AdamWOptions{.lr = settings.lr, .eps = 0.01});
    return std::make_unique<lockstep::SGD>(model, lockstep::SGDOptions{.lr = settings.lr, .momentum = 0.9});
  }();
  lockstep::Optimizer& optimizer = *chosen;
  const lockstep::TrainerOptions options{.accumulation_steps = settings.accumulate,
                                         .max_grad_norm = settings.clip,
                                         .precision = lockstep::parse_precision(settings.precision),
                                         .scaler = {.initial_scale = 256}};
  auto trainer = model->returns_loss()
                     ? lockstep::supervised_trainer(model, optimizer, lockstep::kOwnLoss, options)
                     : lockstep::supervised_trainer(model, optimizer, lockstep::cross_entropy, options);
  auto evaluator = lockstep::supervised_evaluator(model, {.keeps_predictions = !settings.only_loss});
  if (model->returns_loss()) {
    evaluator.attach("loss", lockstep::OwnLoss());
  } else {
    evaluator.attach("loss", lockstep::Loss(lockstep::cross_entropy));
  }
  if (settings.checkpoints)
    trainer.attach(lockstep::Checkpointer({.folder = settings.out / "checkpoints", .resume = true}));
  trainer.on(lockstep::Event::Started, [] { lockstep::log::info("Started"); });
  trainer.on(lockstep::kOptimizerStepped.once(1), [] { lockstep::log::info("Stepped"); });
  std::vector<at::Tensor> losses;
  std::vector<int64_t> waits;
  trainer.on(lockstep::kOptimizerStepped, [&] {
    losses.push_back(model.loss().to(at::kDouble));
    waits.push_back(lockstep::testing::simulated::host_waits());
  });
  trainer.run(loader, {.max_epochs = 1, .max_iterations = settings.max_iterations});

  evaluator.run(loader);
  if (model.world().rank() == 0) lockstep::save_weights(model, settings.out / "model.safetensors");
  TensorMap found{{"loss", evaluator.state().metrics.at("loss").tensor()}};
  if (!settings.no_predictions) found["predictions"] = lockstep::predict(model, loader);
  if (!losses.empty()) found.insert({{"step_losses", at::stack(losses)}, {"host_waits", at::tensor(waits)}});
  return found;
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  lockstep::Flags flags;
  flags.add("--model", settings.model, "A .pt2 file");
  flags.add("--data", settings.data, "A safetensors file of the inputs, and any labels");
  flags.add("--out", settings.out, "Folder for results.safetensors");
  flags.add("--weights", settings.weights, "To load first");
  flags.add("--batch-norm", settings.batch_norm, "Mode", {"per-rank", "synchronized", "frozen"});
  flags.add("--precision", settings.precision, "Of the forward pass", {"fp32", "bf16", "fp16"});
  flags.add("--batch-size", settings.batch_size, "Train in such batches, rather than call once", 1);
  flags.add("--micro-batch-size", settings.micro_batch_size, "The most rows at once", 1);
  flags.add("--micro-batch-tokens", settings.micro_batch_tokens, "The most packed tokens at once", 1);
  flags.add("--max-iters", settings.max_iterations, "Stop early", 1);
  flags.add("--accumulate", settings.accumulate, "Iterations in a step", 1);
  flags.add("--lr", settings.lr, "Of SGD", 0);
  flags.add("--shard", settings.sharding, "What the ranks divide");
  flags.add("--recompute", settings.recompute, "Each block");
  flags.add("--as-written", settings.as_written, "Without the rewrites");
  flags.add("--by-rows", settings.by_rows, "How the model's own loss counts");
  flags.add("--eval", settings.eval, "Call in evaluation mode");
  flags.add("--channels-last", settings.channels_last, "Of the parameters");
  flags.add("--checkpoints", settings.checkpoints, "Resume, and save at the end");
  flags.add("--optimizer", settings.optimizer, "torch is LibTorch's SGD", {"sgd", "adamw", "torch"});
  flags.add("--clip", settings.clip, "The gradient's largest norm", 0);
  flags.add("--bucket-bytes", settings.bucket_bytes, "Of DataParallel", 1);
  flags.add("--overlap-parameters", settings.overlap_parameters, "With the next forward pass");
  flags.add("--shard-within-node", settings.shard_within_node, "And repeat that on each");
  flags.add("--no-predictions", settings.no_predictions, "After training, give only the loss");
  flags.add("--only-loss", settings.only_loss, "Call and evaluate without the other outputs");
  flags.add("--watch", settings.watch, "Log the calls of attention");
  return lockstep::run(argc, argv, flags, [&](const lockstep::World& world) {
    using enum lockstep::BatchNormMode;
    const std::map<std::string, lockstep::BatchNormMode> modes{
        {"per-rank", PerRank}, {"synchronized", Synchronized}, {"frozen", Frozen}};
    const auto load = [&] {
      return ExportedModel(settings.model, {.batch_norm = modes.at(settings.batch_norm),
                                            .recompute = settings.recompute,
                                            .rewrites = settings.as_written ? lockstep::GraphRewrites::none()
                                                                            : lockstep::GraphRewrites(),
                                            .loss_counts_by_rows = settings.by_rows});
    };
    Model model(world, load,
                {.bucket_bytes = settings.bucket_bytes,
                 .channels_last = settings.channels_last,
                 .overlap_parameters = settings.overlap_parameters,
                 .sharding = lockstep::parse_sharding(settings.sharding),
                 .shard_within_node = settings.shard_within_node});
    if (!settings.weights.empty()) lockstep::load_weights(model, settings.weights);
    if (settings.watch) lockstep::testing::log_attention_calls();
    const TensorMap results = settings.batch_size ? train(model, settings) : call(model, settings);
    if (world.rank() == 0) lockstep::save_safetensors(settings.out / "results.safetensors", {.tensors = results});
  });
}
