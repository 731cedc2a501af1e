#include <lockstep/handlers/checkpoint/run_state/frozen_weights.h>

#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <lockstep/distributed/data_parallel.h>
#include <lockstep/formats/mapped_weights.h>
#include <lockstep/formats/weights.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail {
namespace {

bool is_shared_model(const TrackedPart& part) {
  return part.model != nullptr && part.save_shares;
}

/// Of whole tensors, although each rank reads only its share. A collective, if there are any.
std::map<std::string, uint32_t> crc32s_from_shares(const World& world, const TensorMap& tensors) {
  if (tensors.empty()) return {};
  std::vector<int64_t> own;
  for (const auto& [name, tensor] : tensors) own.push_back(crc32_term_of_share(tensor));
  const at::Tensor sums = at::zeros({std::ssize(own)}, at::kLong);
  for (const at::Tensor& terms : world.labelled("the frozen weights' checksums").all_gather(at::tensor(own)))
    sums.bitwise_xor_(terms);
  std::map<std::string, uint32_t> crc32s;
  for (const auto* sum = sums.const_data_ptr<int64_t>(); const auto& [name, tensor] : tensors)
    crc32s[name] = static_cast<uint32_t>(*sum++);
  return crc32s;
}

}  // namespace

FrozenWeights::FrozenWeights(const EngineBase& engine) {
  for (const auto& [name, part] : tracked_parts(engine)) {
    if (!is_shared_model(part)) continue;
    for (const at::Tensor& weight : part.model->parameters()) {
      if (std::shared_ptr<const Origin> origin = origin_of(weight)) loaded_[id_of(weight)] = {std::move(origin)};
    }
  }
}

bool FrozenWeights::is_intact(const at::Tensor& weight) {
  if (weight.requires_grad() || !loaded_.contains(id_of(weight))) return false;
  auto& [origin, checksums] = loaded_.at(id_of(weight));
  if (!origin->file->is_in_place()) return false;
  if (untouched_origin(weight) == origin.get()) return true;
  std::vector<int64_t> present = block_checksums(weight);
  if ((present.empty() || present != checksums) && !origin->equals(weight)) return false;
  checksums = std::move(present);
  return true;
}

PlacedState FrozenWeights::abridged_state(const TrackedPart& part, const World& world) {
  PlacedState state = part.state();
  if (!is_shared_model(part)) return state;
  const World ranks = world.labelled("the frozen weights that a checkpoint leaves out");
  const std::vector<NamedTensor> weights = part.model->named_parameters();
  // Each rank answers for what it would save.
  const at::Tensor are_intact = at::ones({std::ssize(weights)}, at::kInt);
  int* const answers = are_intact.data_ptr<int>();
  std::map<TensorId, size_t> first_places;
  for (size_t place = 0; place < weights.size(); ++place) {
    const at::Tensor& weight = weights[place].tensor;
    if (!weight.requires_grad() && loaded_.contains(id_of(weight))) loaded_.at(id_of(weight)).origin->file->keep_open();
    if (const auto [first, is_first] = first_places.try_emplace(id_of(weight), place); !is_first) {
      answers[place] = answers[first->second];
    } else if (state.values_of(ranks.rank(), weight)) {
      answers[place] = is_intact(weight) ? 1 : 0;
    }
  }
  MappedFiles(weights).check();
  ranks.all_reduce(are_intact, ReduceOp::Min);

  OmittedWeights omitted;
  for (size_t place = 0; ranks.rank() == 0 && place < weights.size(); ++place) {
    const auto& [name, weight] = weights[place];
    if (answers[place] == 1) omitted[name] = OmittedWeight::of(weight, *loaded_.at(id_of(weight)).origin);
  }
  abridge(state.contents, ranks.broadcast(encode_omitted(omitted)));
  return state;
}

Completion completion_for(const DataParallelBase* model, const Safetensors& saved) {
  if (model == nullptr) return {};
  const TensorMap weights = all_weights_of(*model);
  TensorMap sharded;
  for (const auto& [name, omitted] : omitted_from(saved)) {
    const auto found = weights.find(name);
    if (found != weights.end() && share_of(found->second) && found->second.is_contiguous()) sharded.insert(*found);
  }
  return {
      .target = [weights](const std::string& name) { return weights.contains(name) ? weights.at(name) : at::Tensor(); },
      .known_crc32s = crc32s_from_shares(model->world(), sharded)};
}

}  // namespace lockstep::detail
