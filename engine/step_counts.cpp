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

}  // namespace

void add_up_counts(const World& world, const Division& division, std::span<const StepBatch> batches,
                   Precision precision) {
  std::vector<at::Tensor> own;
  for (const StepBatch& batch : batches) {
    for (const MicroBatch<StepResult>& part : batch.parts) own.push_back(counts_of(part, world.device(), precision));
  }
  const at::Tensor totals = division.sum(world.labelled("the counts of the model's loss"), at::stack(own));
  for (const StepBatch& batch : batches) {
    for (const MicroBatch<StepResult>& part : batch.parts) {
      part.counts->totals = totals;
      part.counts->scale = totals[-1].div(std::max<int64_t>(part.rows, 1));
    }
  }
}

}  // namespace lockstep::detail
