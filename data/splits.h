#pragma once

// The indices of a dataset's parts, for Subset. They depend on the seed alone, so every rank finds the same.

#include <cstdint>
#include <vector>

namespace lockstep {

/// A part for each of `shares`, which add up to 1. Each part's indices are in order.
std::vector<std::vector<int64_t>> random_split(int64_t size, const std::vector<double>& shares, uint64_t seed = 0);

/// The same, with each label divided in those shares too, to within one sample.
std::vector<std::vector<int64_t>> stratified_split(const std::vector<int64_t>& labels,
                                                   const std::vector<double>& shares, uint64_t seed = 0);

/// For a DataLoader's `weights`: those with which each label is drawn equally often.
std::vector<double> balancing_weights(const std::vector<int64_t>& labels);

}  // namespace lockstep
