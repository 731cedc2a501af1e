// Prints the best rate of a large product while every rank computes one, in GFLOP/s for all ranks together.

#include <algorithm>
#include <chrono>
#include <iostream>

#include <ATen/ops/rand.h>

#include <lockstep/lockstep.h>

int main(int argc, char** argv) {
  lockstep::Flags flags("Times a large matrix product.");
  return lockstep::run(argc, argv, flags, [](const lockstep::World& world) {
    double best = 0;
    for (const int64_t side : {576, 768, 1152, 2304}) {
      const at::Tensor left = at::rand({side, side});
      const at::Tensor right = at::rand({side, side});
      const double operations = 2.0 * static_cast<double>(side * side * side);
      for (int turn = 0; turn < 5; ++turn) {
        world.barrier();
        const auto start = std::chrono::steady_clock::now();
        double done = 0;
        while (done < 1e10) {
          left.mm(right);
          done += operations;
        }
        world.barrier();
        const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
        best = std::max(best, world.size() * done / time.count());
      }
    }
    if (world.rank() == 0) std::cout << best << '\n';
  });
}
