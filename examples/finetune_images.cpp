// Fine-tunes any exported image classifier on a folder of pictures.
//
//   lockstep launch -n 4 finetune_images --model model.pt2 --data DIR

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <set>

#include <lockstep/lockstep.h>

#include "run_settings.h"

namespace {

namespace fs = std::filesystem;
using lockstep::Error;
using lockstep::Event;
using Pictures = lockstep::Subset<lockstep::ImageFolder>;

struct Settings {
  RunSettings run{.out = "runs/finetune_images", .batch_size = 32, .usual_epochs = 5};
  fs::path model;
  fs::path data;
  double lr = 1e-3;
  double least_crop = 0.35;
  int64_t freeze_epochs = 0;
  int64_t workers = 1;
  std::string batch_norm = "synchronized";
  bool skip_damaged = false;
};

struct Data {
  /// Each part's folder, which may be the same one.
  lockstep::ImageFolder train_folder, validation_folder;
  Pictures train, validation;
};

Pictures all_of(const lockstep::ImageFolder& folder) {
  return {folder, lockstep::random_split(folder.size(), {1})[0]};
}

/// `input` is the model's, [N, C, H, W].
Data find_data(const lockstep::World& world, const Settings& settings, const std::vector<int64_t>& input) {
  const lockstep::ImageSize size(input[2], input[3]);
  const std::vector<lockstep::Transform> augmented{lockstep::RandomResizedCrop{size, {settings.least_crop, 1}},
                                                   lockstep::RandomHorizontalFlip()};
  const std::vector<lockstep::Transform> plain{lockstep::Resize{std::max(size.height, size.width) * 8 / 7},
                                               lockstep::CenterCrop{size}};
  lockstep::ImageFolderOptions options{augmented, {.channels = input[1], .decode_scaled = true}, settings.skip_damaged};

  if (fs::is_directory(settings.data / "train")) {
    for (const char* name : {"val", "validation", "valid"}) {
      if (!fs::is_directory(settings.data / name)) continue;
      const lockstep::ImageFolder train(world, settings.data / "train", options);
      options.classes = train.classes();
      const auto validation = lockstep::ImageFolder(world, settings.data / name, options).with_transforms(plain);
      return {train, validation, all_of(train), all_of(validation)};
    }
  }
  const lockstep::ImageFolder folder(world, settings.data, options);
  const auto parts = lockstep::stratified_split(folder.labels(), {0.8, 0.2});
  if (parts[1].empty()) throw Error(settings.data, " has too few pictures to keep a fifth for validation");
  return {folder, folder, {folder, parts[0]}, {folder.with_transforms(plain), parts[1]}};
}

void draw_samples(Pictures& pictures, const fs::path& path) {
  constexpr int64_t kSide = 4;
  at::Tensor sheet;
  lockstep::SampleRandom random(0);
  for (int64_t place = 0; place < kSide * kSide; ++place) {
    try {
      const at::Tensor image = pictures.get(random.below(pictures.size()), random).image;
      if (!sheet.defined()) sheet = image.new_zeros({image.size(0), kSide, image.size(1), kSide, image.size(2)});
      sheet.select(3, place % kSide).select(1, place / kSide).copy_(image);
    } catch (const lockstep::SkipSample&) {  // NOLINT(bugprone-empty-catch): its place stays black
    }
  }
  if (sheet.defined()) lockstep::write_png(path, sheet.flatten(3, 4).flatten(1, 2));
}

/// The head is the module that has the last parameter. The rest of those that train now is the backbone.
std::vector<at::Tensor> backbone_of(const lockstep::DataParallelBase& model) {
  const auto module_of = [](const std::string& name) { return name.substr(0, name.rfind('.') + 1); };
  const std::vector<lockstep::NamedTensor> parameters = model.named_parameters();
  std::vector<at::Tensor> backbone;
  for (const auto& [name, parameter] : parameters) {
    if (parameter.requires_grad() && module_of(name) != module_of(parameters.back().name))
      backbone.push_back(parameter);
  }
  return backbone;
}

/// The weights of the best evaluation so far. Checkpoints hold them, but they need no checkpoint.
struct BestWeights {
  double accuracy = -1;
  lockstep::TensorMap weights;

  [[nodiscard]] lockstep::StateDict state_dict() const {
    lockstep::StateDict state;
    state.set("accuracy", accuracy);
    state.set("weights", lockstep::StateDict({.tensors = weights}));
    return state;
  }

  void load_state_dict(const lockstep::StateDict& state) {
    accuracy = state.get<double>("accuracy");
    weights = state.get<lockstep::StateDict>("weights").contents().tensors;
  }
};

/// Prints the table by class, writes it as classes.csv, and returns it for the summary.
nlohmann::ordered_json report_classes(const std::vector<std::string>& classes, const at::Tensor& confusion,
                                      const fs::path& out) {
  nlohmann::ordered_json rows;
  std::ostringstream csv("label,class,samples,correct\n", std::ios::ate);
  std::cout << "Samples  Correct  Class\n";
  for (int64_t label = 0; label < std::ssize(classes); ++label) {
    const auto samples = confusion[label].sum().item<int64_t>();
    const auto correct = confusion[label][label].item<int64_t>();
    std::cout << std::setw(7) << samples << std::setw(9) << correct << "  " << lockstep::printable(classes[label])
              << '\n';
    csv << label << ',' << lockstep::csv_cell(classes[label]) << ',' << samples << ',' << correct << '\n';
    rows.push_back({{"name", classes[label]}, {"samples", samples}, {"correct", correct}});
  }
  lockstep::write_file(out / "classes.csv", csv.str());
  return rows;
}

/// Over all ranks, which may have met the same file.
size_t count_skipped(const lockstep::World& world, const Data& data) {
  std::set<std::string> files;
  for (const lockstep::ImageFolder& folder : {data.train_folder, data.validation_folder}) {
    std::ostringstream own;
    for (const int64_t index : folder.skipped()) own << folder.file(index).string() << '\0';
    for (const std::string& list : world.all_gather(own.str())) {
      std::istringstream names(list);
      for (std::string name; std::getline(names, name, '\0');) files.insert(name);
    }
  }
  return files.size();
}

lockstep::ExportedModel load_classifier(const lockstep::World& world, const Settings& settings) {
  using enum lockstep::BatchNormMode;
  const auto mode =
      settings.batch_norm == "synchronized" && world.size() > 1 && !world.exact() ? Synchronized : PerRank;
  lockstep::ExportedModel network(settings.model, {.batch_norm = settings.batch_norm == "frozen" ? Frozen : mode});
  const std::vector<lockstep::TensorInfo> inputs = network.inputs();
  if (inputs.size() != 1 || inputs[0].sizes.size() != 4 || (inputs[0].sizes[1] != 1 && inputs[0].sizes[1] != 3))
    throw Error(settings.model, " must take one batch of images [N, 3, H, W] or [N, 1, H, W]. See: lockstep inspect");
  return network;
}

void train(const lockstep::World& world, const Settings& settings) {
  if (settings.model.empty() || settings.data.empty()) throw Error("both --model and --data are needed");
  const RunSettings& run = settings.run;
  const lockstep::ExportedModel network = load_classifier(world, settings);
  const std::vector<int64_t> input = network.inputs()[0].example_sizes;
  Data data = find_data(world, settings, input);
  const std::vector<std::string>& classes = data.train_folder.classes();
  if (const std::vector<int64_t> output = network.outputs().at(0).sizes;
      output.size() != 2 || output[1] < std::ssize(classes))
    throw Error(settings.data, " has ", classes.size(), " classes, and ", settings.model,
                " must give a score for each. Export it with such a head");
  if (world.rank() == 0) draw_samples(data.train, run.out / "augmented.png");

  lockstep::DataLoaderOptions batches{
      .global_batch_size = run.batch_size,
      .workers = static_cast<int>(std::min<int64_t>(settings.workers, INT_MAX)),
      .on_device = input[1] == 3 ? lockstep::Normalize() : lockstep::Normalize({0.449}, {0.226})};
  const lockstep::DataLoader validation_set(world, data.validation, batches);
  batches.shuffle = true;
  batches.drop_last = data.train.size() > run.batch_size;  // A batch of a few would give batch norms poor statistics.
  const lockstep::DataLoader train_set(world, data.train, batches);

  const lockstep::DataParallel model(world, network, run.parallel({.channels_last = true}));
  lockstep::AdamW optimizer(model, {.lr = settings.lr});
  auto trainer =
      lockstep::supervised_trainer(model, optimizer, lockstep::cross_entropy, {.precision = run.precision()});
  const int64_t steps = run.count_iterations(train_set.size());
  trainer.attach(lockstep::Scheduler(lockstep::Schedule::warm_up_cosine(settings.lr, steps / 10, steps, 0)));
  trainer.on(Event::EpochStarted, [&, backbone = backbone_of(model)] {
    for (const at::Tensor& parameter : backbone)
      parameter.requires_grad_(trainer.state().epoch > settings.freeze_epochs);
  });

  auto evaluator = lockstep::supervised_evaluator(model, {.precision = run.precision()});
  evaluator.attach("accuracy", lockstep::Accuracy());
  evaluator.attach("loss", lockstep::Loss(lockstep::cross_entropy));
  evaluator.attach(lockstep::ProgressBar({.description = "Validation"}));
  BestWeights best;
  trainer.track("best", best);
  evaluator.on(Event::Completed, [&] {
    if (const double accuracy = evaluator.state().metrics.at("accuracy"); accuracy > best.accuracy) {
      best = {accuracy, lockstep::weights_of(model)};
      for (auto& [name, tensor] : best.weights)
        tensor = tensor.detach().to(at::kCPU, tensor.scalar_type(), false, /*copy=*/true);
    }
  });

  lockstep::log::info("Fine-tuning on ", data.train.size(), " pictures of ", classes.size(), " classes, on ", world);
  const lockstep::RunParameters parameters{
      {"batch_size", run.batch_size}, {"lr", settings.lr}, {"freeze_epochs", settings.freeze_epochs}};
  nlohmann::ordered_json summary = train_and_evaluate(run, parameters, trainer, train_set, evaluator, validation_set);

  for (const auto& [name, tensor] : lockstep::weights_of(model)) tensor.detach().copy_(best.weights.at(name));
  auto examiner = lockstep::supervised_evaluator(model, {.precision = run.precision()});
  examiner.attach("confusion", lockstep::ConfusionMatrix());
  const at::Tensor confusion = examiner.run(validation_set).metrics.at("confusion").tensor();
  summary["skipped_files"] = count_skipped(world, data);

  if (world.rank() != 0) return;
  summary["train_samples"] = data.train.size();
  summary["validation_samples"] = examiner.state().samples;
  summary["validation_accuracy"] = best.accuracy;
  summary["classes"] = report_classes(classes, confusion, run.out);
  lockstep::save_weights(model, run.out / "model.safetensors");
  lockstep::write_file(run.out / "summary.json",
                       summary.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + '\n');
  lockstep::log::info("Best validation accuracy ", best.accuracy, ". Those weights and the summary are in ", run.out);
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  lockstep::Flags flags("Fine-tunes an exported image classifier on a folder of pictures, on any number of ranks.");
  flags.add("--model", settings.model, "Exported model, whose input gives the size of the images");
  flags.add("--data", settings.data, "Folder with a folder for each class, or with train/ and val/ that have those");
  flags.add("--lr", settings.lr, "Peak learning rate, after a tenth of the run. It decays to 0", 0);
  flags.add("--freeze-epochs", settings.freeze_epochs, "Epochs at first in which only the last layer learns", 0);
  flags.add("--least-crop", settings.least_crop, "Smallest share of a picture that a random crop takes", 0);
  flags.add("--batch-norm", settings.batch_norm,
            "per-rank is faster, and depends on the rank count. --exact normalises each piece, unless frozen",
            {"synchronized", "per-rank", "frozen"});
  flags.add("--workers", settings.workers, "Threads of each rank that decode", 0);
  flags.may_differ("--workers");
  flags.add("--skip-damaged", settings.skip_damaged, "Leave out pictures that cannot be read");
  settings.run.add_to(flags);
  return lockstep::run(argc, argv, flags, [&](const lockstep::World& world) { train(world, settings); });
}
