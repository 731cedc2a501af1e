#include <lockstep/handlers/checkpoint/store/reader.h>

#include <ATen/ops/empty.h>

#include <lockstep/core/file.h>
#include <lockstep/formats/checkpoint_parts.h>
#include <lockstep/handlers/checkpoint/ranks.h>
#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep::detail {
namespace {

/// `source` is defined on rank 0.
at::Tensor broadcast_on_use(const World& world, const TensorLayout& layout, const at::Tensor& source) {
  return loaded_on_use(layout, at::kCPU, [=] {
    at::Tensor values = source.defined() ? with_memory(source.contiguous()) : at::empty(layout.sizes, layout.type);
    world.broadcast(values.view(-1).view(at::kByte));
    return values;
  });
}

}  // namespace

CheckpointReader::CheckpointReader(const World& world, std::filesystem::path checkpoint, bool is_shared)
    : world_(world.labelled("a part of the checkpoint")),
      path_(std::move(checkpoint)),
      is_shared_(is_shared),
      manifest_(decode_manifest(on_rank_zero_for_all(world, [&] { return encode_manifest(read_manifest(path_)); }))) {}

StateDict CheckpointReader::open(const std::string& part) const {
  if (is_shared_) return StateDict(open_part(path_, manifest_, part));
  Safetensors opened;
  Safetensors outline;  // For each tensor that is still in its file, an empty one whose shape is a 0 and then its own.
  Safetensors state = decode_safetensors(on_rank_zero_for_all(world_, [&] {
    Safetensors small = opened = open_part(path_, manifest_, part);
    for (const auto& [name, tensor] : opened.tensors) {
      if (deferred_storage_of(tensor) == nullptr) continue;
      std::vector<int64_t> shape = tensor.sizes().vec();
      shape.insert(shape.begin(), 0);
      outline.tensors[name] = at::empty(shape, tensor.dtype());
      small.tensors.erase(name);
    }
    return EncodedSafetensors(small).bytes();
  }));
  for (const auto& [name, empty] : decode_safetensors(world_.broadcast(EncodedSafetensors(outline).bytes())).tensors) {
    state.tensors[name] = broadcast_on_use(
        world_, TensorLayout::contiguous(empty.scalar_type(), empty.sizes().slice(1)), opened.tensors[name]);
  }
  return StateDict(std::move(state));
}

void CheckpointReader::read_own(const std::string& part,
                                const std::function<void(bool is_inherited, const StateDict&)>& take) const {
  const std::vector<FileSum>& files = manifest_.parts.at(part).files;
  for (int saved_by = 0; std::cmp_less(saved_by, files.size()); ++saved_by) {
    const std::filesystem::path file = part_path(path_, part, PartKind::PerRank, saved_by);
    const int heir = saved_by % world_.size();
    if (is_shared_ || heir == 0) {
      if (heir == world_.rank()) take(saved_by != heir, StateDict(load_safetensors(file)));
      continue;
    }
    if (world_.rank() != 0 && world_.rank() != heir) continue;
    const at::Tensor bytes = at::empty({static_cast<int64_t>(files[saved_by].bytes)}, at::kByte);
    if (world_.rank() == 0) {
      InputFile(file).read(0, bytes.data_ptr(), bytes.nbytes());
      world_.send(bytes, heir);
    } else {
      world_.receive(bytes, 0);
      take(saved_by != heir,
           StateDict(decode_safetensors({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()})));
    }
  }
}

}  // namespace lockstep::detail
