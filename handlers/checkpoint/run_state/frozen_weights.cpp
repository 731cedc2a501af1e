#include <lockstep/handlers/checkpoint/run_state/frozen_weights.h>

#include <ATen/ops/ones.h>

#include <lockstep/distributed/data_parallel.h>
#include <lockstep/formats/mapped_weights.h>
#include <lockstep/formats/weights.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail {
namespace {

bool is_shared_model(const TrackedPart& part) {
  return part.model != nullptr && part.save_shares;
}

}  // namespace

FrozenWeights::FrozenWeights(const EngineBase& engine) {
  for (const auto& [name, part] : tracked_parts(engine)) {
    if (!is_shared_model(part)) continue;
    for (const at::Tensor& weight : part.model->parameters()) origins_[id_of(weight)] = origin_of(weight);
  }
}

const Origin* FrozenWeights::intact_origin(const at::Tensor& weight) const {
  const auto first = origins_.find(id_of(weight));
  const Origin* const origin = first == origins_.end() ? nullptr : first->second.get();
  if (origin == nullptr || weight.requires_grad() || !origin->file->is_in_place()) return nullptr;
  return untouched_origin(weight) == origin || origin->equals(weight) ? origin : nullptr;
}

PlacedState FrozenWeights::abridged_state(const TrackedPart& part, const World& world) const {
  PlacedState state = part.state();
  if (!is_shared_model(part)) return state;
  const World ranks = world.labelled("the frozen weights that a checkpoint leaves out");
  const std::vector<NamedTensor> weights = part.model->named_parameters();
  // Each rank answers for what it would save.
  const at::Tensor is_intact = at::ones({std::ssize(weights)}, at::kInt);
  int* const answers = is_intact.data_ptr<int>();
  for (size_t place = 0; place < weights.size(); ++place) {
    if (state.values_of(ranks.rank(), weights[place].tensor))
      answers[place] = intact_origin(weights[place].tensor) != nullptr ? 1 : 0;
  }
  MappedFiles(weights).check();
  ranks.all_reduce(is_intact, ReduceOp::Min);

  OmittedWeights omitted;
  for (size_t place = 0; ranks.rank() == 0 && place < weights.size(); ++place) {
    const auto& [name, weight] = weights[place];
    if (answers[place] == 1) omitted[name] = OmittedWeight::of(weight, *origins_.at(id_of(weight)));
  }
  abridge(state.contents, ranks.broadcast(encode_omitted(omitted)));
  return state;
}

Completion completion_for(const DataParallelBase* model) {
  return {.target = [weights = model != nullptr ? all_weights_of(*model) : TensorMap()](const std::string& name) {
    return weights.contains(name) ? weights.at(name) : at::Tensor();
  }};
}

}  // namespace lockstep::detail
