#include <lockstep/handlers/checkpoint/run_state/tracked_part.h>

#include <lockstep/core/tensor_text.h>
#include <lockstep/handlers/checkpoint/ranks.h>
#include <lockstep/handlers/checkpoint/run_state/frozen_weights.h>
#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep::detail {
namespace {

/// As the metadata of a file without tensors.
Safetensors hashes_of(const Safetensors& state) {
  const std::hash<std::string_view> hash;
  Safetensors hashes;
  for (const auto& [name, text] : state.metadata) hashes.metadata[name] = concat(hash(text));
  for (const auto& [name, tensor] : state.tensors) {
    if (!is_at_hand(tensor)) continue;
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

StateDict with_difference(const StateDict& file, const std::string& object, const StateDict& of_rank_zero) {
  Safetensors state = file.get<StateDict>(section_of(object)).contents();
  state.tensors.insert(of_rank_zero.contents().tensors.begin(), of_rank_zero.contents().tensors.end());
  state.metadata.insert(of_rank_zero.contents().metadata.begin(), of_rank_zero.contents().metadata.end());
  return StateDict(std::move(state));
}

/// Rank 0's state. Only what the object reads a share of, and does not keep, stays in its file.
StateDict read_shared(const TrackedPart& part, Safetensors state) {
  for (auto& [entry, tensor] : state.tensors) {
    if (part.placement != PartKind::Sharded) tensor = with_memory(tensor).contiguous();
    if (part.optimizer != nullptr && !entry.starts_with("state.")) tensor = with_memory(tensor);  // A subclass's.
  }
  return StateDict(std::move(state));
}

void load_per_rank(const TrackedPart& part, const CheckpointReader& checkpoint) {
  std::exception_ptr failure;  // It waits, since the other ranks may still have theirs to get.
  checkpoint.read_own(part.name, [&](bool is_inherited, const StateDict& state) {
    try {
      const auto& take = is_inherited ? part.merge : part.load;
      if (take && !failure) take(state);
    } catch (...) {
      failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

SavedDifferences::SavedDifferences(const CheckpointReader& checkpoint) {
  if (!checkpoint.manifest().parts.contains(kDifferencesPart)) return;
  objects = checkpoint.open(kDifferencesPart);
  checkpoint.read_own(kDifferencesPart, [&](bool is_inherited, const StateDict& file) {
    (is_inherited ? inherited.emplace_back() : own) = file;
  });
}

std::optional<std::string> TrackedPart::note_difference(const World& world, const Safetensors& state,
                                                        StateDict& differences) const {
  if (!may_differ || world.size() == 1) return std::nullopt;
  const World ranks = world.labelled("the comparison of shared state");
  const Safetensors hashes = hashes_of(state);
  const Safetensors first = decode_safetensors(ranks.broadcast(EncodedSafetensors(hashes).bytes()));
  StateDict own;
  std::optional<std::string> entry;
  for (const auto& [key, hash] : hashes.metadata) {
    if (first.metadata.contains(key) && first.metadata.at(key) == hash) continue;
    if (!entry) entry = key;
    if (state.tensors.contains(key)) own.set(key, state.tensors.at(key));
    if (state.metadata.contains(key)) own.set(key, state.metadata.at(key));
  }
  const std::optional<int> rank = first_rank_where(ranks, entry.has_value());
  if (!rank) return std::nullopt;
  differences.set(name, "differs");
  differences.set(section_of(name), own);
  return concat(quote(ranks.broadcast(entry.value_or(""), *rank)), " differs between rank 0 and rank ", *rank);
}

std::optional<std::string> TrackedPart::mismatch(const CheckpointReader& checkpoint,
                                                 const SavedDifferences& differences) const {
  const Manifest& manifest = checkpoint.manifest();
  const bool was_per_rank = manifest.parts.at(name).kind == PartKind::PerRank;
  if ((placement == PartKind::PerRank) != was_per_rank && !differences.objects.contains(name)) {
    return concat(
        quote(name),
        was_per_rank ? " is tracked as shared and was saved per rank" : " is tracked per rank and was saved as shared",
        ", so that without 'strict' every rank gets rank 0's");
  }
  const int ranks = checkpoint.world().size();
  if (!(was_per_rank || differences.objects.contains(name)) || merge || manifest.world_size <= ranks)
    return std::nullopt;
  return concat(quote(name), " was saved by each of ", manifest.world_size, " ranks, and has no merge_state_dict for ",
                ranks, ", so that without 'strict' the rest is dropped");
}

std::optional<std::string> TrackedPart::restore(const CheckpointReader& checkpoint,
                                                const SavedDifferences& differences) const {
  if (placement == PartKind::PerRank && checkpoint.manifest().parts.at(name).kind == PartKind::PerRank) {
    load_per_rank(*this, checkpoint);
    return std::nullopt;
  }
  std::optional<std::string> other_weight;
  Safetensors abridged = checkpoint.open(name).contents();
  Completion completion = completion_for(model, abridged);
  completion.accepts_other = [&](const std::string& weight, const OmittedWeight& omitted) {
    const std::shared_ptr<const Origin> own = origin_of(completion.target(weight));
    if (!own || omitted.is_in(own.get())) return false;
    if (!other_weight) {
      other_weight = concat("the frozen ", quote(weight), " of ", quote(name), " has other values in ",
                            quote(own->file->path().string()), " than the saved run had from ",
                            quote(omitted.file.string()), ", and the checkpoint does not hold those");
    }
    return true;
  };
  const StateDict of_rank_zero = read_shared(*this, completed(std::move(abridged), completion));
  std::vector<StateDict> inherited;
  for (const StateDict& file : differences.inherited) {
    // Copies, since the object may keep rank 0's tensors, and merge into them.
    if (merge && differences.objects.contains(name))
      inherited.emplace_back(detached(with_difference(file, name, of_rank_zero).contents()));
  }
  load(with_difference(differences.own, name, of_rank_zero));
  for (const StateDict& saved : inherited) merge(saved);
  return other_weight;
}

std::map<std::string, TrackedPart> tracked_parts(const EngineBase& engine) {
  std::map<std::string, TrackedPart> parts;
  for (const auto& [name, details] : engine.detail_tracking()) {
    const auto& [save, load] = engine.tracked_states().at(name);
    parts[name] = {details, name, load, details.save_shares ? details.save_shares : save};
  }
  return parts;
}

}  // namespace lockstep::detail
