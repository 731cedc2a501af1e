// Times training steps with and without logging, in turns, and prints one line for each pair of turns, for loggers.py.

#include <chrono>
#include <iostream>

#include <lockstep/lockstep.h>

#include "image_models.h"

namespace {

using Clock = std::chrono::steady_clock;

struct Settings {
  std::filesystem::path data;
  std::filesystem::path out;
  std::string log = "tensorboard";
  int64_t steps = 200;
  int64_t pairs = 60;
};

void time_turns(const lockstep::World& world, const Settings& settings) {
  lockstep::DataLoader train_set(world, fashion_mnist(settings.data, "train"),
                                 {.global_batch_size = 128, .shuffle = true, .drop_last = true});
  const lockstep::DataParallel model(world, image_model("mlp"));
  lockstep::AdamW optimizer(model, {.lr = 1e-3});
  auto plain = lockstep::supervised_trainer(model, optimizer, lockstep::cross_entropy);
  auto logged = lockstep::supervised_trainer(model, optimizer, lockstep::cross_entropy);
  const lockstep::Logger logger(world, {.folder = settings.out, .trackers = settings.log, .required = true});
  lockstep::log_training(logger, logged);

  // A turn with logging ends when its points are written, so it bears all of the background thread's work.
  const auto microseconds_per_step = [&](lockstep::SupervisedEngine& trainer) {
    world.barrier();
    const Clock::time_point start = Clock::now();
    trainer.run(train_set, {.max_iterations = trainer.state().iteration + settings.steps});
    if (&trainer == &logged && !logger.flush()) throw lockstep::Error("a tracker did not take its points");
    return std::chrono::duration<double, std::micro>(Clock::now() - start).count() /
           static_cast<double>(settings.steps);
  };
  for (int64_t pair = 0; pair <= settings.pairs; ++pair) {
    const bool plain_first = pair % 2 == 0;
    const double first = microseconds_per_step(plain_first ? plain : logged);
    const double second = microseconds_per_step(plain_first ? logged : plain);
    const bool is_warm = pair > 0;
    if (is_warm && world.rank() == 0)
      std::cout << (plain_first ? first : second) << ' ' << (plain_first ? second : first) << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  lockstep::Flags flags("Times training steps with and without logging.");
  flags.add("--data", settings.data, "Folder of Fashion-MNIST", "FASHION_MNIST_DIR");
  flags.add("--out", settings.out, "Folder for the trackers' files");
  flags.add("--log", settings.log, "Trackers, joined by commas");
  flags.add("--steps", settings.steps, "Steps in a turn", 1);
  flags.add("--pairs", settings.pairs, "Pairs of turns, after one to warm up", 1);
  return lockstep::run(argc, argv, flags, [&](const lockstep::World& world) { time_turns(world, settings); });
}
