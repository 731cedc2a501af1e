#include <lockstep/handlers/checkpoint/run_state.h>

#include <algorithm>

#include <lockstep/core/generators.h>
#include <lockstep/core/log.h>
#include <lockstep/core/random.h>
#include <lockstep/distributed/collectives/agreement.h>
#include <lockstep/formats/checkpoint_parts.h>
#include <lockstep/handlers/checkpoint/difference.h>
#include <lockstep/handlers/checkpoint/run_identity.h>
#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep::detail {
namespace {

std::string generator_key(size_t rank, at::Device device) {
  return concat("rank.", rank, '.', c10::DeviceTypeName(device.type(), /*lower_case=*/true));
}

StateDict save_generators(const World& world) {
  StateDict state;
  for (const at::Device device : random_devices(world.device())) {
    const std::vector<at::Tensor> all = world.labelled("the checkpoint's generators").gather(generator_state(device));
    for (size_t rank = 0; rank < all.size(); ++rank) state.set(generator_key(rank, device), all[rank]);
  }
  return state;
}

struct RunPart : EngineBase::TrackedState, TrackingDetails {
  [[nodiscard]] bool is_per_rank() const { return tracking == Tracking::PerRank; }

  /// Its state as this rank has it, and how that is to be kept.
  [[nodiscard]] Snapshot::Part state() const {
    if (is_per_rank()) return {PartKind::PerRank, save().contents()};
    if (!save_shares) return {PartKind::Replicated, save().contents()};
    Safetensors contents = save_shares().contents();
    const bool is_divided =
        std::ranges::any_of(contents.tensors, [](const auto& entry) { return share_of(entry.second).has_value(); });
    return {is_divided ? PartKind::Sharded : PartKind::Replicated, std::move(contents)};
  }
};

std::map<std::string, RunPart> tracked_parts(const EngineBase& engine) {
  std::map<std::string, RunPart> parts;
  for (const auto& [name, state] : engine.tracked_states()) parts[name] = {state, engine.detail_tracking().at(name)};
  return parts;
}

std::map<std::string, RunPart> parts_to_save(EngineBase& engine) {
  std::map<std::string, RunPart> parts = tracked_parts(engine);
  parts[kEnginePart].save = [&] {
    StateDict state = engine.state_dict();
    save_identity(engine, state);
    return state;
  };
  return parts;
}

/// What keeps a saved part from being loaded as it is tracked.
std::optional<std::string> mismatch_of(const std::string& name, const RunPart& part, const Manifest& manifest,
                                       const SavedDifferences& differences, int ranks) {
  const bool has_each_ranks = manifest.parts.at(name).kind == PartKind::PerRank;
  if (part.is_per_rank() != has_each_ranks && !differences.has(name)) {
    return concat(quote(name),
                  part.is_per_rank() ? " is tracked per rank and was saved as shared"
                                     : " is tracked as shared and was saved per rank",
                  ", so that without 'strict' every rank gets rank 0's");
  }
  if (!(has_each_ranks || differences.has(name)) || part.merge || manifest.world_size <= ranks) return std::nullopt;
  return concat(quote(name), " was saved by each of ", manifest.world_size, " ranks, and has no merge_state_dict for ",
                ranks, ", so that without 'strict' the rest is dropped");
}

/// Rank 0's state. Only what the object reads a share of, and does not keep, stays in its file.
StateDict read_shared(const CheckpointReader& checkpoint, const std::string& name, const RunPart& part) {
  if (!part.save_shares) return checkpoint.read(name);
  Safetensors state = checkpoint.open(name).contents();
  for (auto& [entry, tensor] : state.tensors) {
    if (part.optimizer != nullptr && !entry.starts_with("state.")) tensor = with_memory(tensor);  // A subclass's.
  }
  return StateDict(std::move(state));
}

void load_shared(const CheckpointReader& checkpoint, const std::string& name, const RunPart& part,
                 const SavedDifferences& differences) {
  const StateDict of_rank_zero = read_shared(checkpoint, name, part);
  const auto inherited = part.merge ? differences.inherited_states(name, of_rank_zero) : std::vector<StateDict>();
  part.load(differences.own_state(name, of_rank_zero));
  for (const StateDict& state : inherited) part.merge(state);
}

void load_per_rank(const CheckpointReader& checkpoint, const std::string& name, const RunPart& part, int ranks) {
  std::exception_ptr failure;  // It waits, since the other ranks may still have theirs to get.
  checkpoint.read_own(name, [&](int saved_by, const StateDict& state) {
    try {
      const auto& take = saved_by < ranks ? part.load : part.merge;
      if (take && !failure) take(state);
    } catch (...) {
      failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

std::string indented(const std::string& text) {
  return join(split(text, '\n'), "\n  ");
}

}  // namespace

void check_run_can_be_saved(EngineBase& engine, const World& world) {
  const std::map<std::string, RunPart> tracked = tracked_parts(engine);
  std::vector<std::string> names;
  names.reserve(tracked.size());
  for (const auto& [name, part] : tracked) names.push_back(name + (part.is_per_rank() ? " per rank" : ""));
  if (const auto other = find_dissent(world.labelled("the Checkpointer's check"), join(names))) {
    fail("rank ", other->rank, " tracks [", other->text, "] for checkpoints, but rank 0 tracks [",
         other->text_of_rank_zero, "]. Attach and track objects with state on every rank");
  }
  for (const auto& [name, part] : tracked) {
    const Snapshot::Part state = part.state();
    for (const auto& [key, tensor] : state.file.tensors) {
      if (tensor.defined() && tensor.is_complex() && tensor.scalar_type() != at::kComplexFloat)
        fail("cannot save ", quote(key), " of ", quote(name), ": safetensors has complex64, and no other complex type");
      if (const auto share = share_of(tensor); share && !share->is_parameter && state.kind != PartKind::Sharded)
        fail("cannot save ", quote(key), " of ", quote(name),
             ", which is sharded. Track its owner by itself, as shared");
    }
  }
  complete_identity(engine, world);
}

Snapshot snapshot_run(EngineBase& engine, const World& world, std::set<std::string>& warned_of) {
  Snapshot snapshot;
  StateDict differences;
  for (const auto& [name, part] : parts_to_save(engine)) {
    Snapshot::Part state = part.state();
    if (const auto difference = part.may_differ ? find_difference(world, state.file) : std::nullopt) {
      note_difference(differences, name, *difference);
      if (warned_of.insert(name).second && world.rank() == 0) {
        log::warning(quote(name), " is tracked as shared, but its ", quote(difference->entry),
                     " differs between rank 0 and rank ", difference->rank,
                     ". Checkpoints keep each rank's, so a resume on fewer ranks needs its merge_state_dict. If it is "
                     "meant to differ, pass lockstep::per_rank to track()");
      }
    }
    for (const auto& [key, tensor] : state.file.tensors)
      snapshot.has_sharded_parameters |=
          state.kind == PartKind::Sharded && share_of(tensor).value_or(Share()).is_parameter;
    if (state.kind == PartKind::Sharded) state.file = file_of_shares(state.file, world.rank());
    if (state.kind != PartKind::Replicated || world.rank() == 0) snapshot.parts[name] = std::move(state);
  }
  if (!differences.contents().metadata.empty())
    snapshot.parts[kDifferencesPart] = {PartKind::PerRank, differences.contents()};
  const StateDict generators = save_generators(world);
  if (world.rank() == 0) snapshot.parts[kGeneratorsPart] = {PartKind::Replicated, generators.contents()};
  return snapshot;
}

std::function<void()> remember_run(EngineBase& engine, const World& world) {
  const auto from_rank_zero = [&](const Safetensors& state) {
    return decode_safetensors(world.broadcast(world.rank() == 0 ? EncodedSafetensors(state).bytes() : ""));
  };
  std::vector<std::pair<RunPart, StateDict>> parts;
  for (const auto& [name, part] : tracked_parts(engine)) {
    auto [kind, state] = part.state();
    parts.emplace_back(part, kind == PartKind::Replicated
                                 ? from_rank_zero(state)
                                 : detached(std::move(state), /*keeps_shares=*/kind == PartKind::Sharded));
  }
  return [parts = std::move(parts), generators = StateDict(from_rank_zero(save_generators(world).contents())), world] {
    for (const auto& [part, state] : parts) part.load(state);
    restore_generators(generators, world, 0);
  };
}

StateDict restore_run(EngineBase& engine, const World& world, const CheckpointReader& checkpoint, bool strict) {
  const Manifest& manifest = checkpoint.manifest();
  const SavedDifferences differences(checkpoint, world);
  StateDict engine_state;
  StateDict generators;
  std::map<std::string, RunPart> parts = tracked_parts(engine);
  parts[kEnginePart].load = [&](const StateDict& saved) { engine.load_state_dict(engine_state = saved); };
  parts[kGeneratorsPart].load = [&](const StateDict& saved) { generators = saved; };

  std::vector<std::string> problems;
  const auto note_unmatched = [&](const std::string& problem) {
    if (strict) problems.push_back(problem);
    if (!strict && world.rank() == 0) log::warning("resuming, although ", problem);
  };
  for (const auto& [name, part] : manifest.parts) {
    if (!parts.contains(name) && name != kDifferencesPart)
      note_unmatched(concat("the checkpoint holds ", quote(name), ", which this run does not track"));
  }
  for (const auto& [name, part] : parts) {
    if (!manifest.parts.contains(name)) {
      note_unmatched(concat("the checkpoint has no ", quote(name)));
      continue;
    }
    if (const auto mismatch = mismatch_of(name, part, manifest, differences, world.size())) note_unmatched(*mismatch);
    try {
      part.is_per_rank() && manifest.parts.at(name).kind == PartKind::PerRank
          ? load_per_rank(checkpoint, name, part, world.size())
          : load_shared(checkpoint, name, part, differences);
    } catch (const JobError&) {
      throw;
    } catch (...) {
      problems.push_back(concat(name, ": ", indented(message_of())));
    }
  }
  if (!problems.empty())
    fail("the checkpoint ", quote(checkpoint.path().string()), " does not fit this run:\n  ", join(problems, "\n  "));
  check_resumed_identity(engine, world, engine_state, checkpoint.path(), strict);
  return generators;
}

void restore_generators(const StateDict& generators, const World& world, int64_t iteration) {
  for (const at::Device device : random_devices(world.device())) {
    if (const std::string key = generator_key(world.exact() ? 0 : world.rank(), device); generators.contains(key)) {
      set_generator_state(device, generators.get<at::Tensor>(key));
    } else {
      // A rank or a GPU that the saved run did not have must not repeat a stream that any rank has used.
      seed_generator(device, derive_seed(derive_seed(world.seed(), world.exact() ? 0 : world.rank()), iteration));
    }
  }
}

}  // namespace lockstep::detail
