#include <lockstep/handlers/checkpoint/weight_check.h>

#include <lockstep/formats/weights.h>
#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep::detail {
namespace {

TensorMap weights_in_part(const EngineBase& engine, const std::string& part) {
  const auto& save_shares = engine.detail_tracking().at(part).save_shares;
  Safetensors state = (save_shares ? save_shares() : engine.tracked_states().at(part).save()).contents();
  const bool is_model = state.metadata.contains("modes") && state.metadata.contains("format");
  std::erase_if(state.tensors, [&](const auto& entry) {
    const at::Tensor& tensor = entry.second;
    return !tensor.defined() || !(is_model || (tensor.requires_grad() && tensor.is_leaf()));
  });
  return std::move(state.tensors);
}

/// Of those values that this rank would save.
bool is_spoilt_here(const std::string& name, const at::Tensor& weight, bool saves_whole_tensors) {
  const std::optional<Share> share = share_of(weight);
  return (share || saves_whole_tensors) && are_spoilt(share ? share->values : weight, is_learnt(name, weight));
}

bool saves_whole_tensors(const EngineBase& engine, const World& world, const std::string& part) {
  return world.rank() == 0 || engine.detail_tracking().at(part).tracking == Tracking::PerRank;
}

}  // namespace

WeightCheck::WeightCheck(const EngineBase& engine, const World& world)
    : world_(world.labelled("the Checkpointer's check of the weights")) {
  for (const auto& [part, state] : engine.tracked_states()) {
    const TensorMap weights = weights_in_part(engine, part);
    if (!world_.all_reduce(!weights.empty(), ReduceOp::Max)) continue;
    std::set<std::string>& exempt = exempt_[part];
    for (const auto& [name, weight] : weights) {
      if (!is_learnt(name, weight) && is_spoilt_here(name, weight, saves_whole_tensors(engine, world_, part)))
        exempt.insert(name);
    }
  }
}

std::optional<std::string> WeightCheck::find_spoilt(const EngineBase& engine) const {
  std::string found;
  for (const auto& [part, exempt] : exempt_) {
    for (const auto& [name, weight] : weights_in_part(engine, part)) {
      if (found.empty() && !exempt.contains(name) &&
          is_spoilt_here(name, weight, saves_whole_tensors(engine, world_, part)))
        found = concat(quote(name), " of ", quote(part));
    }
  }
  const int finder = world_.all_reduce(found.empty() ? world_.size() : world_.rank(), ReduceOp::Min);
  return finder < world_.size() ? std::optional(world_.broadcast(found, finder)) : std::nullopt;
}

}  // namespace lockstep::detail
