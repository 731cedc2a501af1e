#include <lockstep/data/splits.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include <lockstep/core/error.h>
#include <lockstep/core/random.h>

namespace lockstep {

std::vector<std::vector<int64_t>> random_split(int64_t size, const std::vector<double>& shares, uint64_t seed) {
  if (size < 0) detail::fail("a dataset cannot have ", size, " samples to split");
  return stratified_split(std::vector<int64_t>(size), shares, seed);
}

std::vector<std::vector<int64_t>> stratified_split(const std::vector<int64_t>& labels,
                                                   const std::vector<double>& shares, uint64_t seed) {
  if (!(std::abs(std::reduce(shares.begin(), shares.end()) - 1) < 1e-6) || std::ranges::min(shares) < 0)
    detail::fail("the shares of a split must add up to 1, and none be negative, but they are [", detail::join(shares),
                 ']');
  std::map<int64_t, std::vector<int64_t>> members;
  for (int64_t index = 0; const int64_t label : labels) members[label].push_back(index++);

  // Each part gets the whole samples of its share of a label. The rest go to those that are owed most, so that many
  // small labels still give each part its share of all.
  std::vector<std::vector<int64_t>> parts(shares.size());
  std::vector<double> owed(shares.size());
  for (const auto& [label, indices] : members) {
    uint64_t taken = 0;
    const auto give = [&](size_t part) {
      parts[part].push_back(indices[detail::permute(taken++, indices.size(), detail::derive_seed(seed, label))]);
      --owed[part];
    };
    std::vector<size_t> waiting;
    for (size_t part = 0; part < shares.size(); ++part) {
      const double due = shares[part] * static_cast<double>(indices.size());
      owed[part] += due;
      for (auto count = static_cast<int64_t>(due); count > 0 && taken < indices.size(); --count) give(part);
      if (shares[part] > 0) waiting.push_back(part);
    }
    std::ranges::stable_sort(waiting, std::greater(), [&](size_t part) { return owed[part]; });
    for (size_t next = 0; taken < indices.size(); ++next) give(waiting[next % waiting.size()]);
  }
  for (std::vector<int64_t>& part : parts) std::ranges::sort(part);
  return parts;
}

std::vector<double> balancing_weights(const std::vector<int64_t>& labels) {
  std::map<int64_t, double> counts;
  for (const int64_t label : labels) ++counts[label];
  std::vector<double> weights;
  weights.reserve(labels.size());
  for (const int64_t label : labels) weights.push_back(1 / counts.at(label));
  return weights;
}

}  // namespace lockstep
