#pragma once

#include <string>

namespace lockstep::launch {

inline constexpr int kMostRanks = 4096;

/// What --nproc-per-node stands for here: a number, "gpu", "cpu" for the cores that this process may use, or "auto" for
/// the GPUs if there are any. Throws for anything else.
int count_ranks(const std::string& choice);

}  // namespace lockstep::launch
