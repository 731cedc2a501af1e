#include <lockstep/distributed/parallel/tally.h>

#include <cmath>
#include <limits>

#include <ATen/ops/stack.h>

#include <lockstep/distributed/dispatch.h>

namespace lockstep::detail {

void Tally::add(const Tally& micro_batch) {
  weight = weight + micro_batch.weight;
  weighted_loss = weighted_loss + micro_batch.weighted_loss;
}

/// A pending weight of 0 gives 0 / 0.
Figure Tally::mean_loss() const {
  return weight.is(0) ? std::numeric_limits<double>::quiet_NaN() : weighted_loss / weight;
}

Tally Tally::combine(const World& world, std::vector<double>& counts, bool may_be_pending) const {
  const size_t first = counts.size();
  counts.insert(counts.end(), {weight.is_known() ? weight.value() : 0, weight.is_known() ? 0.0 : 1.0,
                               may_be_pending ? 0 : weighted_loss.value()});
  const Buffer buffer{reinterpret_cast<std::byte*>(counts.data()), std::ssize(counts), at::kDouble};
  const Call call = Call{.operation = Operation::AllReduce, .label = Label("the end of backward")}.on(
      buffer.type, std::array{buffer.count});
  Dispatch::run(world, Plan{call, [&](Group& group, const Call& checked) { group.all_reduce(checked, buffer); }});
  Tally total{counts[first], counts[first + 2]};
  const bool any_weight_is_pending = counts[first + 1] > 0;
  counts.resize(first);
  if (!may_be_pending) return total;
  if (world.size() == 1) return *this;

  const at::Tensor sums = at::stack({weight.tensor(world.device()), weighted_loss.tensor(world.device())});
  world.labelled("the step's weight and loss").all_reduce(sums);
  if (any_weight_is_pending) total.weight = Figure::pending(sums[0]);
  total.weighted_loss = Figure::pending(sums[1]);
  return total;
}

Figure mean_over_ranks(const World& world, const Figure& weight) {
  if (world.size() == 1) return weight;
  const World ranks = world.labelled("a micro-batch's weight");
  const double mean = ranks.all_reduce(weight.is_known() ? weight.value() : NAN, ReduceOp::Mean);
  if (!std::isnan(mean)) return mean;
  const at::Tensor on_device = weight.tensor(world.device()).clone();
  ranks.all_reduce(on_device, ReduceOp::Mean);
  return Figure::pending(on_device);
}

}  // namespace lockstep::detail
