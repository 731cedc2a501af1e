#include <lockstep/distributed/step/step_totals.h>

#include <cmath>
#include <limits>

#include <ATen/ops/stack.h>

#include <lockstep/distributed/collectives/agreement.h>
#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep::detail {
namespace {

/// What travels with the call when the counts are too many to.
struct Digest {
  double first, second;
  Consensus counts;  ///< Of their hash.

  void take_in(const Digest& higher) {
    first += higher.first;
    second += higher.second;
    counts.take_in(higher.counts);
  }
};

/// One exchange for both, unless the counts are many and differ between the ranks.
std::pair<double, double> sum_with_counts(const World& world, std::pair<double, double> numbers,
                                          std::vector<double>& counts) {
  const size_t first = counts.size();
  counts.insert(counts.end(), {numbers.first, numbers.second});
  const Buffer buffer{reinterpret_cast<std::byte*>(counts.data()), std::ssize(counts), at::kDouble};
  const auto work = [&](Group& group, const Call& call) {
    if (buffer.bytes() <= Attachment::kMostBytes) return group.all_reduce(call, buffer);
    const std::string_view bytes(reinterpret_cast<const char*>(counts.data()), first * sizeof(double));
    Digest digest{numbers.first, numbers.second, {std::hash<std::string_view>()(bytes)}};
    group.checked_call(call, merging(digest), [&](Collectives& ranks) {
      if (digest.counts.differs) {
        ranks.all_reduce(buffer, {});
      } else {
        for (double& count : counts) count *= group.size();
      }
      counts[first] = digest.first;
      counts[first + 1] = digest.second;
    });
  };
  const Call call{.operation = Operation::AllReduce, .label = Label("the end of backward")};
  Dispatch::run(world, Plan{call.on(buffer.type, std::array{buffer.count}), work});
  numbers = {counts[first], counts[first + 1]};
  counts.resize(first);
  return numbers;
}

}  // namespace

void StepTotals::add(const StepTotals& micro_batch) {
  weight = weight + micro_batch.weight;
  weighted_loss = weighted_loss + micro_batch.weighted_loss;
}

/// A pending weight of 0 gives 0 / 0.
DeviceScalar StepTotals::mean_loss() const {
  return weight.is(0) ? std::numeric_limits<double>::quiet_NaN() : weighted_loss / weight;
}

StepTotals StepTotals::sum_on_host(const World& world, std::vector<double>& counts) const {
  const auto [total_weight, total_loss] = sum_with_counts(world, {weight.value(), weighted_loss.value()}, counts);
  return {total_weight, total_loss};
}

StepTotals StepTotals::sum_on_device(const World& world, std::vector<double>& counts) const {
  const auto [known_weight, pending_weights] =
      sum_with_counts(world, weight.is_known() ? std::pair(weight.value(), 0.0) : std::pair(0.0, 1.0), counts);
  if (world.size() == 1) return *this;
  const at::Tensor sums = at::stack({weight.tensor(world.device()), weighted_loss.tensor(world.device())});
  world.labelled("the step's weight and loss").all_reduce(sums);
  return {pending_weights > 0 ? DeviceScalar::pending(sums[0]) : known_weight, DeviceScalar::pending(sums[1])};
}

DeviceScalar sum_weights(const World& world, const DeviceScalar& weight) {
  const World ranks = world.labelled("a micro-batch's weight");
  const double sum = ranks.all_reduce(weight.is_known() ? weight.value() : NAN);
  if (!std::isnan(sum)) return sum;
  const at::Tensor on_device = weight.tensor(world.device()).clone();
  ranks.all_reduce(on_device);
  return DeviceScalar::pending(on_device);
}

}  // namespace lockstep::detail
