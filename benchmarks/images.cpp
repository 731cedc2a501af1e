// Lockstep's side of images.py: the dataflow benchmark on a folder of JPEGs, once for each line of its input.

#include <iostream>

#include <lockstep/lockstep.h>

int main(int argc, char** argv) {
  std::filesystem::path folder;
  int64_t batches = 10;
  bool normalize = false;
  lockstep::Flags flags;
  flags.add("--data", folder, "Class folders");
  flags.add("--batches", batches, "Of 32 images, in a turn", 1);
  flags.add("--normalize", normalize, "Make them float32 too");
  return lockstep::run(argc, argv, flags, [&](const lockstep::World& world) {
    const lockstep::ImageFolder pictures(
        world, folder, {.transforms = {lockstep::RandomResizedCrop{224}, lockstep::RandomHorizontalFlip()}});
    lockstep::DataLoaderOptions options{.global_batch_size = 32, .shuffle = true, .drop_last = true};
    if (normalize) options.on_device = lockstep::Normalize();
    options.seed = 0;
    for (std::string line; std::getline(std::cin, line); ++*options.seed) {
      lockstep::DataflowBenchmark benchmark(world, {.iterations = batches});
      std::cout << benchmark.run(lockstep::DataLoader(world, pictures, options)).overall.samples_per_second << '\n'
                << std::flush;
    }
  });
}
