#pragma once

#include <filesystem>
#include <fstream>
#include <iostream>

#include <nlohmann/json.hpp>

#include <lockstep/distributed/world.h>

/// A job's side of contest.py, which keeps several jobs alive and lets one run at a time. Without a folder of pipes,
/// the job never waits.
class Referee {
 public:
  Referee(const lockstep::World& world, const std::filesystem::path& pipes) : world_(world) {
    if (!pipes.empty()) pipe_.open(pipes / std::to_string(world.rank()));
  }

  void report(const nlohmann::json& figures) const {
    if (world_.rank() == 0) std::cout << figures << '\n' << std::flush;
  }

  void await_turn() {
    if (pipe_.is_open() && pipe_.get() == EOF) throw std::runtime_error("the contest has been called off");
    world_.barrier();
  }

 private:
  lockstep::World world_;
  std::ifstream pipe_;
};
