#include <lockstep/handlers/checkpoint/run_state.h>

#include <ranges>

#include <ATen/ops/empty.h>
#include <c10/util/strides.h>

#include <lockstep/core/checkpoint_format.h>
#include <lockstep/core/file.h>
#include <lockstep/core/generators.h>
#include <lockstep/core/large_tensor.h>
#include <lockstep/core/log.h>
#include <lockstep/core/random.h>
#include <lockstep/distributed/collectives/agreement.h>
#include <lockstep/distributed/collectives/dispatch.h>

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

std::map<std::string, EngineBase::TrackedState> parts_of(EngineBase& engine) {
  std::map<std::string, EngineBase::TrackedState> parts = engine.tracked_states();
  parts[kEnginePart] = {[&] { return engine.state_dict(); },
                        [&](const StateDict& saved) { engine.load_state_dict(saved); }};
  return parts;
}

/// Whether nothing else can reach its memory. That of `from_blob` is not resizable.
bool is_unshared(const at::Tensor& tensor) {
  return tensor.use_count() == 1 && tensor.storage().use_count() == 1 && tensor.storage().resizable();
}

/// The state in host memory that training will not change.
StateDict detached(const StateDict& state) {
  Safetensors contents{.metadata = state.contents().metadata};
  for (const auto& [name, tensor] : state.contents().tensors) {
    if (!tensor.defined() || tensor.layout() != at::kStrided)
      fail("cannot save ", quote(name), ": it is not a dense tensor");
    const bool is_ready = is_unshared(tensor) && tensor.is_cpu() && tensor.is_contiguous() && !tensor.requires_grad();
    contents.tensors[name] =
        is_ready ? tensor
                 : large_tensor(tensor.sizes(), c10::contiguous_strides(tensor.sizes()), tensor.scalar_type())
                       .copy_(tensor.detach());
  }
  return StateDict(std::move(contents));
}

/// Parts travel one at a time, so that a rank holds at most one of them twice.
StateDict receive_part(const World& world, const std::filesystem::path& path) {
  at::Tensor bytes;
  const std::string size = on_rank_zero_for_all(world, [&] {
    const InputFile file(path);
    bytes = at::empty({static_cast<int64_t>(file.size())}, at::kByte);
    file.read(0, bytes.data_ptr(), file.size());
    return concat(file.size());
  });
  if (!bytes.defined()) bytes = at::empty({parse_integer(size).value_or(0)}, at::kByte);
  world.labelled("a part of the checkpoint").broadcast(bytes);
  return StateDict(decode_safetensors({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()}));
}

std::string indented(const std::string& text) {
  return join(split(text, '\n'), "\n  ");
}

}  // namespace

std::string on_rank_zero_for_all(const World& world, const std::function<std::string()>& work) {
  std::string reply;
  try {
    if (world.rank() == 0) reply = '+' + work();
  } catch (...) {
    reply = '-' + message_of();
  }
  reply = world.labelled("rank 0's work on checkpoints").broadcast(reply);
  if (reply.starts_with('-')) throw SharedError(reply.substr(1), Dispatch::group(world).members().front());
  return reply.substr(1);
}

void check_run_can_be_saved(EngineBase& engine, const World& world) {
  const auto& tracked = engine.tracked_states();
  if (const auto other = find_dissent(world.labelled("the Checkpointer's check"), join(std::views::keys(tracked)))) {
    fail("rank ", other->rank, " tracks [", other->text, "] for checkpoints, but rank 0 tracks [",
         other->text_of_rank_zero, "]. Attach and track objects with state on every rank");
  }
  for (const auto& [name, part] : tracked) {
    const StateDict state = part.save();
    for (const auto& [key, tensor] : state.contents().tensors) {
      if (tensor.defined() && tensor.is_complex() && tensor.scalar_type() != at::kComplexFloat)
        fail("cannot save ", quote(key), " of ", quote(name), ": safetensors has complex64, and no other complex type");
    }
  }
}

std::map<std::string, StateDict> snapshot_run(EngineBase& engine, const World& world) {
  std::map<std::string, StateDict> snapshot;
  const auto add = [&](const std::string& name, const StateDict& state) {
    if (world.rank() == 0) snapshot[name] = detached(state);
  };
  for (const auto& [name, part] : parts_of(engine)) add(name, part.save());
  add(kGeneratorsPart, save_generators(world));
  return snapshot;
}

std::function<void()> remember_run(EngineBase& engine, const World& world) {
  const std::map<std::string, StateDict> snapshot = snapshot_run(engine, world);
  const auto receive = [&](const std::string& name) {
    const std::string bytes = world.rank() == 0 ? EncodedSafetensors(snapshot.at(name).contents()).bytes() : "";
    return StateDict(decode_safetensors(world.broadcast(bytes)));
  };
  std::vector<std::pair<EngineBase::TrackedState, StateDict>> parts;
  for (const auto& [name, part] : engine.tracked_states()) parts.emplace_back(part, receive(name));
  return [parts = std::move(parts), generators = receive(kGeneratorsPart), world] {
    for (const auto& [part, state] : parts) part.load(state);
    restore_generators(generators, world, 0);
  };
}

StateDict restore_run(EngineBase& engine, const World& world, const std::filesystem::path& path, bool strict) {
  const Manifest manifest =
      decode_manifest(on_rank_zero_for_all(world, [&] { return encode_manifest(read_manifest(path)); }));
  StateDict generators;
  std::map<std::string, EngineBase::TrackedState> parts = parts_of(engine);
  parts[kGeneratorsPart].load = [&](const StateDict& saved) { generators = saved; };

  std::vector<std::string> problems;
  const auto note_unmatched = [&](const std::string& problem) {
    if (strict) problems.push_back(problem);
    if (!strict && world.rank() == 0) log::warning("resuming, although ", problem);
  };
  for (const auto& [name, part] : manifest.parts) {
    if (!parts.contains(name))
      note_unmatched(concat("the checkpoint holds ", quote(name), ", which this run does not track"));
  }
  for (const auto& [name, part] : parts) {
    if (!manifest.parts.contains(name)) {
      note_unmatched(concat("the checkpoint has no ", quote(name)));
      continue;
    }
    try {
      part.load(receive_part(world, part_path(path, name)));
    } catch (const JobError&) {
      throw;
    } catch (...) {
      problems.push_back(concat(name, ": ", indented(message_of())));
    }
  }
  if (!problems.empty())
    fail("the checkpoint ", quote(path.string()), " does not fit this run:\n  ", join(problems, "\n  "));
  return generators;
}

void restore_generators(const StateDict& generators, const World& world, int64_t iteration) {
  for (const at::Device device : random_devices(world.device())) {
    if (const std::string key = generator_key(world.rank(), device); generators.contains(key)) {
      set_generator_state(device, generators.get<at::Tensor>(key));
    } else {
      // A rank or a GPU that the saved run did not have must not repeat a stream that any rank has used.
      seed_generator(device, derive_seed(derive_seed(world.seed(), world.rank()), iteration));
    }
  }
}

}  // namespace lockstep::detail
