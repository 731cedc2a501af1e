#pragma once

#include <chrono>
#include <functional>
#include <iostream>

#include <lockstep/distributed/world.h>

/// Runs `plain` and `loaded`, which each take `steps` steps, in alternating order. After one pair to warm up, rank 0
/// prints the microseconds of a step of each, a line for each pair, for turns.py.
inline void take_turns(const lockstep::World& world, int64_t pairs, int64_t steps, const std::function<void()>& plain,
                       const std::function<void()>& loaded) {
  const auto time = [&](const std::function<void()>& turn) {
    world.barrier();
    const auto start = std::chrono::steady_clock::now();
    turn();
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() /
           static_cast<double>(steps);
  };
  for (int64_t pair = 0; pair <= pairs; ++pair) {
    const bool plain_first = pair % 2 == 0;
    const double first = time(plain_first ? plain : loaded);
    const double second = time(plain_first ? loaded : plain);
    if (pair > 0 && world.rank() == 0)
      std::cout << (plain_first ? first : second) << ' ' << (plain_first ? second : first) << '\n';
  }
}
