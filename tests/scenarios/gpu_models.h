#pragma once

// Lockstep's side of scripts/gpu_checks/agreement.py and speed.py, which do the same in Python.

#include <filesystem>
#include <string>

#include <lockstep/core/flags.h>
#include <lockstep/distributed/world.h>

struct ModelJob {
  std::filesystem::path model;
  std::filesystem::path data;
  std::filesystem::path out;
  std::string precision = "fp32";
  int64_t batch_size = 1;
  int64_t steps = 1;
  double lr = 0;
  bool recompute = false;

  void add_to(lockstep::Flags& flags);
};

/// An epoch of SGD, each step of which is seeded with its number. Saves the weights, and the "losses", in `out`.
void train_exported(const lockstep::World& world, const ModelJob& job);

/// Prints the time of an AdamW step and the GPU's peak memory, and leaves a trace of one more step in `out`.
void time_exported(const lockstep::World& world, const ModelJob& job);
