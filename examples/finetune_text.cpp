// Fine-tunes a text classifier that was defined in Python. No line here depends on its architecture.
//
//   python examples/prepare_text.py texts.csv DIR
//   lockstep launch -n 4 finetune_text --data DIR

#include <lockstep/lockstep.h>

#include "run_settings.h"

namespace {

namespace fs = std::filesystem;

struct Settings {
  RunSettings run{.out = "runs/finetune_text", .batch_size = 16, .usual_epochs = 2};
  fs::path data;
  fs::path model;
  double lr = 3e-5;
  bool recompute = false;
  bool in_order = false;
};

/// The file's "labels" are the targets, and its other tensors go to the model by name.
lockstep::TensorDataset read_tokens(const fs::path& path) {
  return lockstep::TensorDataset(lockstep::load_safetensors(path).tensors);
}

/// With the configuration and the tokenizer beside the weights, `from_pretrained` takes the folder.
void save_pretrained(const lockstep::DataParallelBase& model, const Settings& settings) {
  lockstep::save_weights(model, settings.run.out / "model.safetensors");
  if (fs::is_directory(settings.data / "configuration"))
    fs::copy(settings.data / "configuration", settings.run.out,
             fs::copy_options::overwrite_existing | fs::copy_options::recursive);
}

void train(const lockstep::World& world, const Settings& settings) {
  if (settings.data.empty()) throw lockstep::Error("--data must name the folder that prepare_text.py wrote");
  const RunSettings& run = settings.run;
  const lockstep::DataLoader train_set(world, read_tokens(settings.data / "train.safetensors"),
                                       {.global_batch_size = run.batch_size, .shuffle = !settings.in_order});
  const lockstep::DataLoader validation_set(world, read_tokens(settings.data / "validation.safetensors"),
                                            {.global_batch_size = run.batch_size});

  const fs::path file = settings.model.empty() ? settings.data / "model.pt2" : settings.model;
  const lockstep::DataParallel model(
      world, [&] { return lockstep::ExportedModel(file, {.recompute = settings.recompute}); }, run.parallel());
  lockstep::AdamW optimizer(model, {.lr = settings.lr});
  auto trainer = lockstep::supervised_trainer(model, optimizer, lockstep::cross_entropy,
                                              {.max_grad_norm = 1.0, .precision = run.precision()});
  const int64_t steps = run.count_iterations(train_set.size());
  trainer.attach(lockstep::Scheduler(lockstep::Schedule::warm_up_cosine(settings.lr, steps / 10, steps, 0)));

  auto evaluator = lockstep::supervised_evaluator(model, {.precision = run.precision()});
  evaluator.attach("accuracy", lockstep::Accuracy());
  evaluator.attach("loss", lockstep::Loss(lockstep::cross_entropy));
  evaluator.attach(lockstep::ProgressBar({.description = "Validation"}));

  lockstep::log::info("Fine-tuning ", file, " on ", world);
  const lockstep::RunParameters parameters{{"batch_size", run.batch_size}, {"lr", settings.lr}};
  nlohmann::ordered_json summary = train_and_evaluate(run, parameters, trainer, train_set, evaluator, validation_set);

  if (world.rank() != 0) return;
  const double accuracy = evaluator.state().metrics.at("accuracy");
  summary["validation_samples"] = evaluator.state().samples;
  summary["validation_loss"] = static_cast<double>(evaluator.state().metrics.at("loss"));
  summary["validation_accuracy"] = accuracy;
  save_pretrained(model, settings);
  lockstep::write_file(run.out / "summary.json", summary.dump(2) + '\n');
  lockstep::log::info("Validation accuracy ", accuracy, ". The model and its summary are in ", run.out);
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  lockstep::Flags flags("Fine-tunes an exported text classifier, on any number of ranks.");
  flags.add("--data", settings.data, "Folder of train.safetensors and validation.safetensors, from prepare_text.py");
  flags.add("--model", settings.model, "Exported model: model.pt2 in that folder");
  flags.add("--lr", settings.lr, "Peak learning rate, after a tenth of the run. It decays to 0", 0);
  flags.add("--recompute", settings.recompute, "Compute each block's activations again in backward, to save memory");
  flags.add("--in-order", settings.in_order, "Do not shuffle the samples");
  settings.run.add_to(flags);
  return lockstep::run(argc, argv, flags, [&](const lockstep::World& world) { train(world, settings); });
}
