// Lockstep's side of the training benchmarks, and their floor. peer.py takes some of these flags.

#include <chrono>
#include <fstream>

#include <torch/csrc/autograd/profiler_kineto.h>

#include <lockstep/lockstep.h>

#include "gpt/corpus.h"
#include "gpt/model.h"
#include "image_models.h"
#include "referee.h"

namespace {

using Clock = std::chrono::steady_clock;
using lockstep::Event;
using Loader = lockstep::DataLoader<lockstep::Batch>;

struct Settings {
  std::filesystem::path data;
  std::filesystem::path text;
  std::filesystem::path exported;
  std::filesystem::path photos;
  std::filesystem::path pipes;
  std::filesystem::path checkpoints;
  std::filesystem::path trace;
  std::string model = "mlp";
  std::string precision = "fp32";
  std::string sharding = "optimizer";
  int64_t warm_up = 10;
  int64_t turns = 1;
  int64_t steps = 300;
  std::optional<int64_t> batch_size;
  std::optional<int64_t> samples;
  int64_t width = 512;
  int64_t bucket_bytes = lockstep::DataParallelOptions().bucket_bytes;
  bool no_overlap = false;
  bool overlap_parameters = false;
  bool no_test = false;
  bool floor = false;
};

template <class Module>
struct Workload {
  Module module;
  lockstep::LossFunction loss;
  Loader train_set;
  Loader test_set;
  double lr = 1e-3;
};

lockstep::DataLoaderOptions training_batches(int64_t size) {
  return {.global_batch_size = size, .shuffle = true, .drop_last = true};
}

Workload<torch::nn::Sequential> images(const lockstep::World& world, const Settings& settings) {
  const auto data = [&](const std::string& part) {
    if (!settings.samples) return fashion_mnist(settings.data, part);
    const int64_t count = part == "train" ? *settings.samples : 1;
    const at::Generator same_on_all_ranks = lockstep::SampleRandom(0).generator();
    return lockstep::TensorDataset(at::rand({count, 1, 28, 28}, same_on_all_ranks),
                                   at::randint(10, {count}, same_on_all_ranks, at::kLong));
  };
  return {image_model(settings.model, settings.width), lockstep::cross_entropy,
          Loader(world, data("train"), training_batches(settings.batch_size.value_or(128))),
          Loader(world, data("t10k"), {.global_batch_size = 250})};
}

Workload<std::shared_ptr<gpt::Model>> text(const lockstep::World& world, const Settings& settings) {
  constexpr gpt::Shape kDistilGpt2{.layers = 6, .heads = 12, .width = 768, .context = 1024, .vocabulary = 50257};
  constexpr gpt::Shape kDeep{.layers = 12, .heads = 12, .width = 768, .context = 16};
  const gpt::Shape shape =
      std::map<std::string, gpt::Shape>{{"gpt", {}}, {"distilgpt2", kDistilGpt2}, {"deep", kDeep}}.at(settings.model);
  const gpt::Corpus corpus = gpt::split(gpt::read_text(settings.text), std::min<int64_t>(shape.context, 128));
  return {std::make_shared<gpt::Model>(shape), gpt::next_token_loss,
          Loader(world, corpus.train, training_batches(settings.batch_size.value_or(16))),
          Loader(world, corpus.validation, {.global_batch_size = 32})};
}

/// Its samples are beside it, and are taken in order. Without a loss function, the model returns its own.
Workload<lockstep::ExportedModel> exported(const lockstep::World& world, const Settings& settings) {
  const lockstep::ExportedModel model(settings.exported);
  const auto data =
      lockstep::load_safetensors(std::filesystem::path(settings.exported).replace_extension("safetensors"));
  const Loader samples(world, lockstep::TensorDataset(data.tensors),
                       {.global_batch_size = settings.batch_size.value()});
  return {model, model.returns_loss() ? nullptr : lockstep::cross_entropy, samples, samples, 2e-5};
}

/// JPEGs in class folders, for an exported model of 128 x 128 pixels.
Workload<lockstep::ExportedModel> photos(const lockstep::World& world, const Settings& settings) {
  constexpr int64_t kSide = 128;
  const lockstep::ImageFolder folder(
      world, settings.photos, {.transforms = {lockstep::RandomResizedCrop{kSide}, lockstep::RandomHorizontalFlip()}});
  lockstep::DataLoaderOptions batches = training_batches(settings.batch_size.value());
  batches.on_device = lockstep::Normalize();
  return {lockstep::ExportedModel(settings.exported), lockstep::cross_entropy, Loader(world, folder, batches),
          Loader(world, folder.with_transforms({lockstep::ResizeTo{kSide}}), batches), 2e-5};
}

/// A figure of /proc/self/status, such as "VmRSS:".
double mebibytes(const std::string& name) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != name;) {
  }
  double kibibytes = 0;
  status >> kibibytes;
  return kibibytes / 1024;
}

void start_libtorch_profiler(at::Device device) {
  namespace profiler = torch::autograd::profiler;
  const profiler::ProfilerConfig config(profiler::ProfilerState::KINETO);
  std::set activities{profiler::ActivityType::CPU};
  if (device.is_cuda()) activities.insert(profiler::ActivityType::CUDA);
  profiler::prepareProfiler(config, activities);
  profiler::enableProfiler(config, activities);
}

/// Times the turns of a run, which begin after its warm-up. One more step follows the last.
class Stopwatch {
 public:
  Stopwatch(const lockstep::World& world, const Settings& settings)
      : world_(world), settings_(settings), referee_(world, settings.pipes) {}

  [[nodiscard]] int64_t total_steps() const { return settings_.warm_up + settings_.turns * settings_.steps + 1; }

  void start_step() {
    if (done_ < settings_.warm_up || (done_ - settings_.warm_up) % settings_.steps != 0) return;
    const double between_steps = milliseconds_since(step_ended_);
    lockstep::detail::StreamEvent(world_.device()).wait();
    const double step = milliseconds_since(turn_started_) / static_cast<double>(settings_.steps);
    if (done_ > settings_.warm_up) {
      figures_ = {{"ms_per_step", world_.all_reduce(step, lockstep::ReduceOp::Mean)},
                  {"ms_between_steps", world_.all_reduce(between_steps, lockstep::ReduceOp::Max)}};
    }
    if (!settings_.trace.empty() && world_.rank() == 0) {
      if (done_ == settings_.warm_up) start_libtorch_profiler(world_.device());
      if (done_ + 1 == total_steps()) torch::autograd::profiler::disableProfiler()->save(settings_.trace);
    }
    referee_.report(figures_);
    referee_.await_turn();
    turn_started_ = Clock::now();
  }

  void end_step() {
    ++done_;
    step_ended_ = Clock::now();
  }

  void finish(const nlohmann::json& more) {
    figures_.update(more);
    referee_.report(figures_);
  }

 private:
  static double milliseconds_since(Clock::time_point start) {
    return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
  }

  const lockstep::World& world_;
  const Settings& settings_;
  Referee referee_;
  nlohmann::json figures_ = nlohmann::json::object();
  int64_t done_ = 0;
  Clock::time_point turn_started_, step_ended_;
};

template <class Module>
lockstep::SupervisedEngine make_trainer(const lockstep::DataParallel<Module>& model, lockstep::Optimizer& optimizer,
                                        const lockstep::LossFunction& loss, const lockstep::TrainerOptions& options) {
  if constexpr (std::same_as<Module, lockstep::ExportedModel>) {
    if (!loss) return lockstep::supervised_trainer(model, optimizer, lockstep::kOwnLoss, options);
  }
  return lockstep::supervised_trainer(model, optimizer, loss, options);
}

/// `idle_mebibytes` is what the process held before it had a model.
void time_training(const lockstep::World& world, const Settings& settings, const auto& workload,
                   double idle_mebibytes) {
  const lockstep::DataParallel model(world, workload.module,
                                     {.bucket_bytes = settings.bucket_bytes,
                                      .overlap = !settings.no_overlap,
                                      .channels_last = true,
                                      .overlap_parameters = settings.overlap_parameters,
                                      .sharding = lockstep::parse_sharding(settings.sharding)});
  lockstep::AdamW optimizer(model, {.lr = workload.lr});
  auto trainer =
      make_trainer(model, optimizer, workload.loss, {.precision = lockstep::parse_precision(settings.precision)});
  if (!settings.checkpoints.empty()) {
    trainer.attach(lockstep::Checkpointer(
        {.folder = settings.checkpoints, .every_iterations = settings.steps, .at_end = false, .keep_last = 1}));
  }
  Stopwatch stopwatch(world, settings);
  trainer.on(Event::GetBatchStarted, [&] { stopwatch.start_step(); });
  trainer.on(Event::IterationCompleted, [&] { stopwatch.end_step(); });
  trainer.run(workload.train_set, {.max_iterations = stopwatch.total_steps()});

  int64_t parameters = 0;
  for (const at::Tensor& parameter : model.parameters()) parameters += parameter.numel();
  nlohmann::json more{
      {"parameters", parameters}, {"peak_mebibytes", mebibytes("VmHWM:")}, {"idle_mebibytes", idle_mebibytes}};
  if (!settings.no_test) {
    auto evaluator = lockstep::supervised_evaluator(model);
    if (workload.loss) {
      evaluator.attach("loss", lockstep::Loss(workload.loss));
    } else {
      evaluator.attach("loss", lockstep::OwnLoss());
    }
    evaluator.run(workload.test_set);
    more["test_loss"] = double(evaluator.state().metrics.at("loss"));
  }
  stopwatch.finish(more);
}

/// Forward and backward alone, on one batch of this rank's share, while the other ranks do the same.
void time_floor(const lockstep::World& world, const Settings& settings, const auto& workload) {
  const lockstep::Batch batch = *workload.train_set.pass(0).begin();
  auto model = workload.module;
  model->to(world.device());
  for (const at::Tensor& parameter : model->parameters()) {
    if (parameter.dim() == 4) parameter.set_data(parameter.detach().clone(at::MemoryFormat::ChannelsLast));
  }
  Stopwatch stopwatch(world, settings);
  for (int64_t step = 0; step < stopwatch.total_steps(); ++step) {
    stopwatch.start_step();
    model->zero_grad();
    std::optional<lockstep::Autocast> autocast(std::in_place, world.device(),
                                               lockstep::parse_precision(settings.precision));
    const at::Tensor loss = workload.loss(model->forward(batch.inputs), batch.targets).mean;
    autocast.reset();
    loss.backward();
    stopwatch.end_step();
  }
  stopwatch.finish(nlohmann::json::object());
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  lockstep::Flags flags("Times training steps, and prints a line of JSON after the warm-up, each turn and the end.");
  flags.add("--data", settings.data, "Folder of Fashion-MNIST", "FASHION_MNIST_DIR");
  flags.add("--text", settings.text, "File for the language models");
  flags.add("--model", settings.model, "Workload", {"mlp", "cnn", "gpt", "distilgpt2", "deep"});
  flags.add("--exported", settings.exported, "A .pt2 file to train in its place");
  flags.add("--photos", settings.photos, "Class folders, on which to train the exported model");
  flags.add("--precision", settings.precision, "Of the forward pass", {"fp32", "bf16"});
  flags.add("--warm-up", settings.warm_up, "Steps before the first turn", 1);
  flags.add("--turns", settings.turns, "Timed runs of steps", 0);
  flags.add("--steps", settings.steps, "Steps in a turn", 1);
  flags.add("--pipes", settings.pipes, "Folder of the pipes that give each rank its turns");
  flags.add("--checkpoints", settings.checkpoints, "Folder for a checkpoint after every --steps steps");
  flags.add("--trace", settings.trace, "File for LibTorch's profile of rank 0's turns, with each GPU kernel");
  flags.add("--batch-size", settings.batch_size, "Over all ranks", 1);
  flags.add("--samples", settings.samples, "So many random images, in place of Fashion-MNIST", 1);
  flags.add("--width", settings.width, "Of the hidden layers of mlp", 1);
  flags.add("--bucket-bytes", settings.bucket_bytes, "Size of the gradient buckets", 1);
  flags.add("--no-overlap", settings.no_overlap, "Send gradients only after backward");
  flags.add("--overlap-parameters", settings.overlap_parameters, "Send parameters behind the next forward pass");
  flags.add("--shard", settings.sharding, "What the ranks divide", {"optimizer", "gradients", "parameters"});
  flags.add("--no-test", settings.no_test, "Do not report the test loss");
  flags.add("--floor", settings.floor, "Time forward and backward alone");
  return lockstep::run(argc, argv, flags, [&](const lockstep::World& world) {
    const double idle = mebibytes("VmRSS:");
    if (!settings.exported.empty())
      return time_training(world, settings, (settings.photos.empty() ? exported : photos)(world, settings), idle);
    const auto time = [&](const auto& workload) {
      settings.floor ? time_floor(world, settings, workload) : time_training(world, settings, workload, idle);
    };
    settings.model == "mlp" || settings.model == "cnn" ? time(images(world, settings)) : time(text(world, settings));
  });
}
