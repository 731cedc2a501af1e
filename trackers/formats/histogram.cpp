#include <lockstep/trackers/formats/histogram.h>

#include <algorithm>
#include <cmath>

namespace lockstep::detail {

size_t fill_histogram(HistogramPoint& point, std::span<const double> values) {
  constexpr size_t kBins = 64;
  double least = INFINITY;
  double greatest = -INFINITY;
  size_t counted = 0;
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    least = std::min(least, value);
    greatest = std::max(greatest, value);
    point.sum += value;
    point.sum_of_squares += value * value;
    ++counted;
  }
  if (counted == 0) return 0;

  // Dividing first keeps the widest range finite.
  const double width = greatest / kBins - least / kBins;
  const size_t bins = width > 0 ? kBins : 1;
  for (size_t edge = 0; edge <= bins; ++edge)
    point.edges.push_back(std::lerp(least, greatest, static_cast<double>(edge) / static_cast<double>(bins)));
  point.counts.assign(bins, 0);
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    const double position = width > 0 ? (value / kBins - least / kBins) / width * kBins : 0;
    ++point.counts[std::min(static_cast<size_t>(position), bins - 1)];
  }
  return counted;
}

}  // namespace lockstep::detail
