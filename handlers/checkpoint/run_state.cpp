#include <lockstep/handlers/checkpoint/run_state.h>

#include <lockstep/core/generators.h>
#include <lockstep/core/log.h>
#include <lockstep/core/random.h>
#include <lockstep/core/version.h>
#include <lockstep/distributed/collectives/agreement.h>
#include <lockstep/formats/mapped_weights.h>
#include <lockstep/formats/weights.h>
#include <lockstep/handlers/checkpoint/ranks.h>
#include <lockstep/handlers/checkpoint/run_state/identity.h>
#include <lockstep/handlers/checkpoint/run_state/tracked_part.h>

namespace lockstep::detail {
namespace {

std::string generator_key(size_t rank, at::Device device) {
  return concat("rank.", rank, '.', c10::DeviceTypeName(device.type(), /*lower_case=*/true));
}

StateDict gather_generators(const World& world) {
  StateDict state;
  for (const at::Device device : random_devices(world.device())) {
    const std::vector<at::Tensor> all = world.labelled("the checkpoint's generators").gather(generator_state(device));
    for (size_t rank = 0; rank < all.size(); ++rank) state.set(generator_key(rank, device), all[rank]);
  }
  return state;
}

void load_generators(const StateDict& generators, const World& world, int64_t iteration) {
  const int stream = Dispatch::job(world).generator_stream(world.rank());
  for (const at::Device device : random_devices(world.device())) {
    if (const std::string key = generator_key(stream, device); generators.contains(key)) {
      set_generator_state(device, generators.get<at::Tensor>(key));
    } else {
      // A rank or a GPU that the saved run did not have must not repeat a stream that any rank has used.
      seed_generator(device, derive_seed(derive_seed(world.seed(), stream), iteration));
    }
  }
}

TensorMap weights_in(const PlacedState& state) {
  const bool is_model = state.contents.metadata.contains("modes") && state.contents.metadata.contains("format");
  TensorMap weights;
  for (const auto& [name, tensor] : state.contents.tensors) {
    if (tensor.defined() && (is_model || (tensor.requires_grad() && tensor.is_leaf()))) weights[name] = tensor;
  }
  return weights;
}

/// Of those values that this rank would save.
bool is_spoilt_on(int rank, const PlacedState& state, const std::string& name, const at::Tensor& weight) {
  const std::optional<at::Tensor> values = state.values_of(rank, weight);
  return values && are_spoilt(*values, is_learnt(name, weight));
}

void warn_of_other_exact_terms(const Manifest& saved, const World& world) {
  const std::string& terms = Dispatch::job(world).exact_terms();
  if (saved.exact_terms == terms || world.rank() != 0) return;
  const auto told = [](const std::string& text) {
    return text.empty() ? "not exact" : "exact with " + printable(text);
  };
  log::warning("this run will not have the bits of one that was never stopped. It is ", told(terms),
               ", and its checkpoint was ", told(saved.exact_terms));
}

}  // namespace

RunState::RunState(EngineBase& engine, World world) : world_(std::move(world)), frozen_(engine) {
  const World ranks = world_.labelled("the Checkpointer's check");
  const std::map<std::string, TrackedPart> parts = tracked_parts(engine);
  std::vector<std::string> names;
  names.reserve(parts.size());
  for (const auto& [name, part] : parts)
    names.push_back(name + (part.placement == PartKind::PerRank ? " per rank" : ""));
  if (const auto other = find_dissent(ranks, join(names))) {
    fail("rank ", other->rank, " tracks [", other->text, "] for checkpoints, but rank 0 tracks [",
         other->text_of_rank_zero, "]. Attach and track objects with state on every rank");
  }
  for (const auto& [name, part] : parts) {
    const PlacedState state = part.state();
    state.check_can_be_saved(name);
    has_sharded_parameters_ |= state.has_sharded_parameters();
    const TensorMap weights = weights_in(state);
    if (!ranks.all_reduce(!weights.empty(), ReduceOp::Max)) continue;
    std::set<std::string>& exempt = may_hold_nan_[name];
    for (const auto& [key, weight] : weights) {
      if (!is_learnt(key, weight) && is_spoilt_on(ranks.rank(), state, key, weight)) exempt.insert(key);
    }
  }
  complete_identity(engine, world_);
}

std::optional<std::string> RunState::find_spoilt_weight(const EngineBase& engine) const {
  const World ranks = world_.labelled("the Checkpointer's check of the weights");
  const std::map<std::string, TrackedPart> parts = tracked_parts(engine);
  std::string found;
  for (const auto& [name, exempt] : may_hold_nan_) {
    const PlacedState state = parts.at(name).state();
    for (const auto& [key, weight] : weights_in(state)) {
      if (!found.empty() || exempt.contains(key) || untouched_origin(weight) != nullptr) continue;
      if (is_spoilt_on(ranks.rank(), state, key, weight)) found = concat(quote(key), " of ", quote(name));
    }
  }
  const std::optional<int> finder = first_rank_where(ranks, !found.empty());
  return finder ? std::optional(ranks.broadcast(found, *finder)) : std::nullopt;
}

Snapshot RunState::snapshot(EngineBase& engine) {
  Snapshot taken{{.written_by = std::string(version()),
                  .iteration = engine.state().iteration,
                  .epoch = engine.state().epoch,
                  .world_size = world_.size(),
                  .exact_terms = Dispatch::job(world_).exact_terms(),
                  .fingerprint = engine.hooks().fingerprint ? engine.hooks().fingerprint() : ""}};
  const auto add = [&](const std::string& name, const PlacedState& state) {
    if (auto file = state.file_of(world_.rank())) taken.parts[name] = {state.placement, std::move(*file)};
  };
  std::map<std::string, TrackedPart> parts = tracked_parts(engine);
  parts[kEnginePart].save = [&] { return state_with_identity(engine); };
  StateDict differences;
  for (const auto& [name, part] : parts) {
    const PlacedState state = frozen_.abridged_state(part, world_);
    add(name, state);
    const std::optional<std::string> difference = part.note_difference(world_, state.contents, differences);
    if (difference && differing_objects_.insert(name).second && world_.rank() == 0) {
      log::warning(quote(name), " is tracked as shared, but its ", *difference,
                   ". Checkpoints keep each rank's, so a resume on fewer ranks needs its merge_state_dict. If it is "
                   "meant to differ, pass lockstep::per_rank to track()");
    }
  }
  if (!differences.contents().metadata.empty()) add(kDifferencesPart, {PartKind::PerRank, differences.contents()});
  add(kGeneratorsPart, {PartKind::Replicated, gather_generators(world_).contents()});
  return taken;
}

void RunState::restore(EngineBase& engine, const CheckpointReader& checkpoint, bool strict) {
  const Manifest& manifest = checkpoint.manifest();
  const SavedDifferences differences(checkpoint);
  StateDict engine_state;
  generators_.emplace();
  std::map<std::string, TrackedPart> parts = tracked_parts(engine);
  parts[kEnginePart] = {{}, kEnginePart, [&](const StateDict& saved) { engine.load_state_dict(engine_state = saved); }};
  parts[kGeneratorsPart] = {{}, kGeneratorsPart, [&](const StateDict& saved) { generators_ = saved; }};

  std::vector<std::string> problems;
  const auto note_unmatched = [&](const std::string& problem) {
    if (strict) problems.push_back(problem);
    if (!strict && world_.rank() == 0) log::warning("resuming, although ", problem);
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
    if (const auto mismatch = part.mismatch(checkpoint, differences)) note_unmatched(*mismatch);
    try {
      if (const auto other_weight = part.restore(checkpoint, differences)) note_unmatched(*other_weight);
    } catch (const JobError&) {
      throw;
    } catch (...) {
      problems.push_back(concat(name, ": ", join(split(message_of(), '\n'), "\n  ")));
    }
  }
  if (!problems.empty())
    fail("the checkpoint ", quote(checkpoint.path().string()), " does not fit this run:\n  ", join(problems, "\n  "));
  frozen_ = FrozenWeights(engine);
  check_resumed_identity(engine, world_, engine_state, checkpoint.path(), strict);
  log::info("Resuming from ", quote(checkpoint.path().string()), ", after iteration ", engine.state().iteration);
  warn_of_other_exact_terms(manifest, world_);
}

void RunState::restore_generators(const EngineBase& engine) {
  if (const auto saved = std::exchange(generators_, std::nullopt))
    load_generators(*saved, world_, engine.state().iteration);
}

std::function<void()> remember_run(EngineBase& engine, const World& world) {
  const auto from_rank_zero = [&](const Safetensors& state) {
    return decode_safetensors(world.broadcast(world.rank() == 0 ? EncodedSafetensors(state).bytes() : ""));
  };
  FrozenWeights frozen(engine);
  std::vector<std::pair<TrackedPart, StateDict>> parts;
  for (const auto& [name, part] : tracked_parts(engine)) {
    auto [placement, state] = frozen.abridged_state(part, world);
    parts.emplace_back(part, placement == PartKind::Replicated
                                 ? from_rank_zero(state)
                                 : detached(std::move(state), /*keeps_shares=*/placement == PartKind::Sharded));
  }
  return
      [parts = std::move(parts), generators = StateDict(from_rank_zero(gather_generators(world).contents())), world] {
        for (const auto& [part, state] : parts)
          part.load(StateDict(completed(state.contents(), completion_for(part.model, state.contents()))));
        load_generators(generators, world, 0);
      };
}

}  // namespace lockstep::detail
