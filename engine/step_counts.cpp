#include <lockstep/engine/step_counts.h>

#include <algorithm>

#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <lockstep/core/autocast.h>

namespace lockstep::detail {
namespace {

at::Tensor counts_of(const MicroBatch<StepResult>& part, at::Device device, Precision precision) {
  const auto doubles = at::device(device).dtype(at::kDouble);
  if (part.rows == 0) return at::zeros({part.counts->size}, doubles);
  std::optional<Autocast> autocast;
  if (precision != Precision::Float32) autocast.emplace(device, precision);
  std::vector<at::Tensor> counts = part.counts->count();
  autocast.reset();
  counts.push_back(at::full({1}, part.rows, doubles));
  return at::cat(counts);
}

/// Counts need not be whole numbers, so exact mode adds them in the order of their pieces.
at::Tensor sum_by_piece(const World& world, const at::Tensor& own) {
  const at::Tensor all = at::stack(world.all_gather(own.cpu()), /*dim=*/1).flatten(0, 1);
  const at::Tensor sum = at::zeros({own.size(1)}, at::kDouble);
  for (const at::Tensor& piece : all.unbind()) sum.add_(piece);
  return sum.to(own.device());
}

}  // namespace

void add_up_counts(const World& world, std::span<const StepBatch> batches, Precision precision) {
  std::vector<at::Tensor> own;
  for (const StepBatch& batch : batches) {
    for (const MicroBatch<StepResult>& part : batch.parts) own.push_back(counts_of(part, world.device(), precision));
  }
  const World ranks = world.labelled("the counts of the model's loss");
  const at::Tensor totals = world.exact() ? sum_by_piece(ranks, at::stack(own)) : at::stack(own).sum(0);
  if (!world.exact()) ranks.all_reduce(totals);
  for (const StepBatch& batch : batches) {
    for (const MicroBatch<StepResult>& part : batch.parts) {
      part.counts->totals = totals;
      part.counts->scale = totals[-1].div(std::max<int64_t>(part.rows, 1));
    }
  }
}

}  // namespace lockstep::detail
