#pragma once

#include <span>

#include <lockstep/trackers/tracker.h>

namespace lockstep::detail {

/// Counts the finite `values` into bins of equal width, from the least to the greatest. Returns how many they are.
size_t fill_histogram(HistogramPoint& point, std::span<const double> values);

}  // namespace lockstep::detail
