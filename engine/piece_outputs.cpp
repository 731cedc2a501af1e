#include <lockstep/engine/piece_outputs.h>

#include <ATen/ops/cat.h>

namespace lockstep::detail {
namespace {

/// Undefined unless the rows all have one shape.
at::Tensor joined_rows(const std::vector<SupervisedOutput>& pieces, at::Tensor SupervisedOutput::* member) {
  std::vector<at::Tensor> parts;
  for (const SupervisedOutput& piece : pieces) {
    if ((piece.*member).defined()) parts.push_back(piece.*member);
  }
  if (parts.size() < 2) return parts.empty() ? at::Tensor() : parts.front();
  const bool are_alike = std::ranges::all_of(parts, [&](const at::Tensor& part) {
    return part.dim() > 0 && part.sizes().slice(1) == parts.front().sizes().slice(1);
  });
  return are_alike ? at::cat(parts) : at::Tensor();
}

}  // namespace

std::optional<WeightedLoss> joined_loss(const std::vector<SupervisedOutput>& pieces) {
  std::optional<WeightedLoss> joined;
  double total = 0;
  for (const SupervisedOutput& piece : pieces) {
    const double weight = piece.own_loss ? piece.own_loss->weight.value_or(0).value() : 0;
    if (!piece.own_loss || weight == 0) continue;
    total += weight;
    const at::Tensor mean = piece.own_loss->mean.reshape({});
    joined = WeightedLoss(joined ? joined->mean.lerp(mean, weight / total) : mean, total);
  }
  return joined;
}

SupervisedOutput run_by_piece(const StepBatch& batch,
                              const std::function<SupervisedOutput(const MicroBatch<StepResult>&)>& compute) {
  SupervisedOutput output;
  for_each_piece(batch.rounds, [&](size_t round) {
    SupervisedOutput piece = compute(batch.parts[round]);
    piece.detail_piece = batch.rounds[round];
    if (!batch.rounds[round].is_filler) output.pieces.push_back(std::move(piece));
  });
  output.predictions = joined_rows(output.pieces, &SupervisedOutput::predictions);
  output.targets = joined_rows(output.pieces, &SupervisedOutput::targets);
  output.own_loss = joined_loss(output.pieces);
  return output;
}

}  // namespace lockstep::detail
