// Times the engine's empty loop, or training steps with and without the default handlers, for engine.py.

#include <ranges>

#include <lockstep/lockstep.h>

#include "image_models.h"
#include "turns.h"

namespace {

using lockstep::Event;

void time_empty_loop(const lockstep::World& world) {
  constexpr int64_t kIterations = 10'000'000;
  lockstep::Engine<int64_t> engine(world, [](int64_t /*batch*/) {});
  const lockstep::Seconds elapsed = engine.run(std::views::iota(int64_t{0}, kIterations)).times.run;
  std::cout << elapsed.count() * 1e9 / static_cast<double>(engine.state().iteration) << '\n';
}

/// A turn runs from the middle of one epoch to that of the next, so it bears that epoch's checkpoint and its writing.
void time_defaults(const lockstep::World& world, const std::filesystem::path& data, const std::filesystem::path& out,
                   int64_t pairs) {
  const lockstep::DataLoader train_set(world, fashion_mnist(data, "train"),
                                       {.global_batch_size = 128, .shuffle = true, .drop_last = true});
  const lockstep::DataParallel model(world, image_model("mlp"));
  lockstep::AdamW optimizer(model, {.lr = 1e-3});
  auto plain = lockstep::supervised_trainer(model, optimizer, lockstep::cross_entropy);
  auto loaded = lockstep::supervised_trainer(model, optimizer, lockstep::cross_entropy);
  const int64_t epochs = pairs + 1;
  lockstep::attach_defaults(
      loaded, {.folder = out, .schedule = lockstep::Schedule::cosine(1e-3, 0, epochs * train_set.size())});

  const auto turn_of = [&](lockstep::SupervisedEngine& trainer) {
    const auto is_halfway = [&](const lockstep::State& state, int64_t /*count*/) {
      return state.iteration_in_epoch == train_set.size() / 2;
    };
    trainer.on(Event::IterationCompleted.when(is_halfway), [&trainer] { trainer.interrupt(); });
    return [&] { trainer.run(train_set, {.max_epochs = epochs}); };
  };
  take_turns(world, pairs, train_set.size(), turn_of(plain), turn_of(loaded));
}

}  // namespace

int main(int argc, char** argv) {
  std::filesystem::path data;
  std::filesystem::path out;
  std::optional<int64_t> pairs;
  lockstep::Flags flags("Prints the nanoseconds of an empty iteration, or with --pairs times the default handlers.");
  flags.add("--data", data, "Folder of Fashion-MNIST", "FASHION_MNIST_DIR");
  flags.add("--out", out, "Folder for the checkpoints");
  flags.add("--pairs", pairs, "Pairs of turns, after one to warm up", 1);
  return lockstep::run(argc, argv, flags, [&](const lockstep::World& world) {
    pairs ? time_defaults(world, data, out, *pairs) : time_empty_loop(world);
  });
}
