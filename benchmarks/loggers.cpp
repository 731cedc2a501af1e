// Times training steps with and without logging, in turns, and prints one line for each pair of turns, for loggers.py.

#include <lockstep/lockstep.h>

#include "image_models.h"
#include "turns.h"

namespace {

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

  const auto train = [&](lockstep::SupervisedEngine& trainer) {
    trainer.run(train_set, {.max_iterations = trainer.state().iteration + settings.steps});
  };
  // A turn with logging ends when its points are written, so it bears all of the background thread's work.
  const auto train_and_log = [&] {
    train(logged);
    if (!logger.flush()) throw lockstep::Error("a tracker did not take its points");
  };
  take_turns(world, settings.pairs, settings.steps, [&] { train(plain); }, train_and_log);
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
