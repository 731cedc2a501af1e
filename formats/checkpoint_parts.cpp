#include <lockstep/formats/checkpoint_parts.h>

#include <algorithm>

#include <lockstep/core/large_tensor.h>
#include <lockstep/formats/json.h>
#include <lockstep/torch_internals/deferred_tensor.h>

namespace lockstep::detail {
namespace {

constexpr const char* kSharesKey = "lockstep.shares";

/// A tensor as the ranks' files hold it.
struct SavedShares {
  TensorLayout layout;
  std::vector<Share> shares;  ///< In order.
};

/// Whether the strides are those of some order of the dimensions, without gaps.
bool is_dense(const TensorLayout& layout) {
  if (layout.sizes.size() != layout.strides.size()) return false;
  std::vector<std::pair<int64_t, int64_t>> axes;
  axes.reserve(layout.sizes.size());
  for (size_t axis = 0; axis < layout.sizes.size(); ++axis) axes.emplace_back(layout.strides[axis], layout.sizes[axis]);
  std::ranges::sort(axes);
  const bool is_empty = std::ranges::count(layout.sizes, 0) > 0;
  int64_t covered = 1;
  return std::ranges::all_of(axes, [&](const auto& axis) {
    const auto [stride, size] = axis;
    return stride >= 0 && size >= 0 && (is_empty || size == 1 || stride == covered) &&
           !__builtin_mul_overflow(covered, std::max<int64_t>(size, 1), &covered);
  });
}

void take_shares(Safetensors& file, std::map<std::string, SavedShares>& divided) {
  constexpr size_t kMostNesting = 3;
  const nlohmann::json places = parse_json(file.metadata[kSharesKey], kMostNesting);
  file.metadata.erase(kSharesKey);
  for (const auto& [name, place] : places.items()) {
    const auto values = file.tensors.extract(name);
    if (!values || values.mapped().dim() != 1) fail("it lacks its share of ", quote(name));
    const TensorLayout layout{values.mapped().scalar_type(), place.at("shape"), place.at("strides")};
    SavedShares& saved = divided.try_emplace(name, layout).first->second;
    if (!is_dense(layout) || saved.layout != layout) fail("it has no valid shape and type for ", quote(name));
    if (values.mapped().numel() > 0) saved.shares.push_back({place.at("start"), values.mapped()});
  }
}

void read_shares(const std::vector<Share>& shares, int64_t start, const at::Tensor& destination) {
  for (const Share& share : shares) {
    const int64_t first = std::max(start, share.start);
    const int64_t end = std::min(start + destination.numel(), share.start + share.values.numel());
    if (first >= end) continue;
    fill_share({first - share.start, destination.slice(0, first - start, end - start)}, TensorLayout::of(share.values),
               share.values);
  }
}

at::Tensor joined_shares(const std::string& name, SavedShares saved) {
  std::ranges::sort(saved.shares, {}, &Share::start);
  int64_t covered = 0;
  for (const Share& share : saved.shares) covered = share.start == covered ? covered + share.values.numel() : INT64_MIN;
  if (covered != saved.layout.numel()) fail("the ranks' shares do not make up ", quote(name));
  const auto load = [saved] {
    at::Tensor flat = large_tensor({saved.layout.numel()}, {1}, saved.layout.type);
    read_shares(saved.shares, 0, flat);
    return flat;
  };
  return loaded_on_use(saved.layout, at::kCPU, load, std::bind_front(read_shares, saved.shares));
}

}  // namespace

Safetensors file_of_shares(const Safetensors& state, int rank) {
  Safetensors file;
  if (rank == 0) file.metadata = state.metadata;
  nlohmann::json places = nlohmann::json::object();
  for (const auto& [name, tensor] : state.tensors) {
    const std::optional<Share> share = share_of(tensor);
    if (rank != 0 && (!share || share->is_repeat || share->values.numel() == 0)) continue;
    file.tensors[name] = share ? share->values : tensor;
    if (share)
      places[name] = {{"shape", tensor.sizes().vec()}, {"strides", tensor.strides().vec()}, {"start", share->start}};
  }
  file.metadata[kSharesKey] = json_text(places);
  return file;
}

Safetensors open_part(const std::filesystem::path& checkpoint, const Manifest& manifest, const std::string& name,
                      size_t rank) {
  const auto part = manifest.parts.find(name);
  if (part == manifest.parts.end()) fail("the checkpoint ", quote(checkpoint.string()), " has no ", quote(name));
  const PartKind kind = part->second.kind;
  if (kind != PartKind::Sharded) return open_safetensors(part_path(checkpoint, name, kind, rank));

  Safetensors state;
  std::map<std::string, SavedShares> divided;
  try {
    for (size_t writer = 0; writer < part->second.files.size(); ++writer) {
      Safetensors file = open_safetensors(part_path(checkpoint, name, kind, writer));
      take_shares(file, divided);
      if (writer == 0) state = std::move(file);
    }
    for (auto& [entry, saved] : divided) state.tensors[entry] = joined_shares(entry, std::move(saved));
  } catch (const std::exception&) {
    fail("cannot read ", quote(name), " of the checkpoint ", quote(checkpoint.string()), ": ", message_of());
  }
  return state;
}

Safetensors without_non_persistent_buffers(Safetensors part) {
  std::erase_if(part.tensors,
                [&](const auto& entry) { return part.metadata.erase(kNonPersistentMark + entry.first) > 0; });
  return part;
}

}  // namespace lockstep::detail
