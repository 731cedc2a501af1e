#include <lockstep/handlers/checkpoint/difference.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/handlers/checkpoint/snapshot.h>
#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep::detail {
namespace {

/// As the metadata of a file without tensors.
Safetensors hashes_of(const Safetensors& state) {
  const std::hash<std::string_view> hash;
  Safetensors hashes;
  for (const auto& [name, text] : state.metadata) hashes.metadata[name] = concat(hash(text));
  for (const auto& [name, tensor] : state.tensors) {
    if (!tensor.defined() || tensor.layout() != at::kStrided || deferred_storage_of(tensor) != nullptr) continue;
    const at::Tensor plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
    hashes.metadata[name] +=
        concat(describe(plain), hash({static_cast<const char*>(plain.const_data_ptr()), plain.nbytes()}));
  }
  return hashes;
}

/// No object's name has that character, so the entries of two objects cannot be confused.
std::string section_of(const std::string& object) {
  return object + '/';
}

Safetensors with_difference(const StateDict& file, const std::string& object, const StateDict& of_rank_zero) {
  Safetensors state = file.get<StateDict>(section_of(object)).contents();
  state.tensors.insert(of_rank_zero.contents().tensors.begin(), of_rank_zero.contents().tensors.end());
  state.metadata.insert(of_rank_zero.contents().metadata.begin(), of_rank_zero.contents().metadata.end());
  return state;
}

}  // namespace

std::optional<Difference> find_difference(const World& world, const Safetensors& state) {
  if (world.size() == 1) return std::nullopt;
  const World ranks = world.labelled("the comparison of shared state");
  const Safetensors hashes = hashes_of(state);
  const Safetensors first = decode_safetensors(ranks.broadcast(EncodedSafetensors(hashes).bytes()));
  StateDict own;
  std::optional<std::string> entry;
  for (const auto& [name, hash] : hashes.metadata) {
    if (first.metadata.contains(name) && first.metadata.at(name) == hash) continue;
    if (!entry) entry = name;
    if (state.tensors.contains(name)) own.set(name, state.tensors.at(name));
    if (state.metadata.contains(name)) own.set(name, state.metadata.at(name));
  }
  const int rank = ranks.all_reduce(entry ? ranks.rank() : ranks.size(), ReduceOp::Min);
  if (rank == ranks.size()) return std::nullopt;
  return Difference{rank, ranks.broadcast(entry.value_or(""), rank), std::move(own)};
}

void note_difference(StateDict& file, const std::string& object, const Difference& difference) {
  file.set(object, "differs");
  file.set(section_of(object), difference.own);
}

SavedDifferences::SavedDifferences(const CheckpointReader& checkpoint, const World& world) {
  if (!checkpoint.manifest().parts.contains(kDifferencesPart)) return;
  objects_ = checkpoint.read(kDifferencesPart);
  checkpoint.read_own(kDifferencesPart, [&](int saved_by, const StateDict& file) {
    (saved_by == world.rank() ? own_ : inherited_.emplace_back()) = file;
  });
}

StateDict SavedDifferences::own_state(const std::string& object, const StateDict& of_rank_zero) const {
  return StateDict(with_difference(own_, object, of_rank_zero));
}

std::vector<StateDict> SavedDifferences::inherited_states(const std::string& object,
                                                          const StateDict& of_rank_zero) const {
  std::vector<StateDict> states;
  for (const StateDict& file : inherited_) {
    // Copies, since the object may keep rank 0's tensors, and merge into them.
    if (has(object)) states.emplace_back(detached(with_difference(file, object, of_rank_zero)));
  }
  return states;
}

}  // namespace lockstep::detail
