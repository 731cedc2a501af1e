#include <lockstep/handlers/checkpoint/run_state/placement.h>

#include <algorithm>

#include <lockstep/core/large_tensor.h>
#include <lockstep/formats/checkpoint_parts.h>
#include <lockstep/torch_internals/deferred_tensor.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail {
namespace {

bool is_divided(const at::Tensor& tensor) {
  return share_of(tensor).has_value();
}

/// Of the divided tensors, only these can be gathered.
bool is_sharded_parameter(const at::Tensor& tensor) {
  return share_of(tensor).value_or(Share()).is_parameter;
}

/// Whether nothing else can reach its memory. That of `from_blob` is not resizable.
bool is_unshared(const at::Tensor& tensor) {
  return tensor.use_count() == 1 && tensor.storage().use_count() == 1 && tensor.storage().resizable();
}

at::Tensor copy_on_host(const at::Tensor& tensor) {
  const TensorLayout layout = TensorLayout::contiguous(tensor.scalar_type(), tensor.sizes());
  return large_tensor(layout.sizes, layout.strides, layout.type).copy_(tensor.detach());
}

}  // namespace

at::Tensor own_values(const at::Tensor& tensor) {
  const std::optional<Share> share = share_of(tensor);
  return share ? share->values : tensor;
}

void set_own_values(const at::Tensor& tensor, const at::Tensor& values) {
  if (!is_divided(tensor)) return static_cast<void>(tensor.copy_(values));
  deferred_storage_of(tensor)->edit_share([&] { own_values(tensor).copy_(values); });
  mark_written(tensor);
}

at::Tensor placed_like(const at::Tensor& pattern, const at::Tensor& values) {
  const std::optional<Share> share = share_of(pattern);
  if (!share) return values;
  return share_only({values.scalar_type(), pattern.sizes().vec(), pattern.strides().vec()},
                    {share->start, values, share->is_repeat});
}

bool is_at_hand(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && deferred_storage_of(tensor) == nullptr;
}

void await_readers(const TensorMap& tensors) {
  const auto divided = std::ranges::find_if(tensors, is_divided, &TensorMap::value_type::second);
  if (divided != tensors.end()) deferred_storage_of(divided->second)->await_readers();
}

Safetensors detached(Safetensors state, bool keeps_shares) {
  for (auto& [name, tensor] : state.tensors) {
    if (!tensor.defined() || tensor.layout() != at::kStrided)
      fail("cannot save ", quote(name), ": it is not a dense tensor");
    if (keeps_shares && is_divided(tensor)) {
      tensor = placed_like(tensor, copy_on_host(own_values(tensor)));
    } else if (!is_unshared(tensor) || !tensor.is_cpu() || !tensor.is_contiguous() || tensor.requires_grad()) {
      tensor = copy_on_host(tensor);
    }
  }
  return state;
}

PlacedState::PlacedState(PartKind declared, Safetensors state) : placement(declared), contents(std::move(state)) {
  if (declared == PartKind::Sharded &&
      std::ranges::none_of(contents.tensors, is_divided, &TensorMap::value_type::second))
    placement = PartKind::Replicated;
}

void PlacedState::check_can_be_saved(const std::string& name) const {
  for (const auto& [key, tensor] : contents.tensors) {
    if (tensor.defined() && tensor.is_complex() && tensor.scalar_type() != at::kComplexFloat)
      fail("cannot save ", quote(key), " of ", quote(name), ": safetensors has complex64, and no other complex type");
    if (placement != PartKind::Sharded && is_divided(tensor) && !is_sharded_parameter(tensor))
      fail("cannot save ", quote(key), " of ", quote(name), ", which is sharded. Track its owner by itself, as shared");
  }
}

bool PlacedState::has_sharded_parameters() const {
  return placement == PartKind::Sharded &&
         std::ranges::any_of(contents.tensors, is_sharded_parameter, &TensorMap::value_type::second);
}

std::optional<Safetensors> PlacedState::file_of(int rank) const {
  if (placement == PartKind::Sharded) return file_of_shares(contents, rank);
  return rank == 0 || placement == PartKind::PerRank ? std::optional(contents) : std::nullopt;
}

std::optional<at::Tensor> PlacedState::values_of(int rank, const at::Tensor& tensor) const {
  if (rank != 0 && placement != PartKind::PerRank && !is_divided(tensor)) return std::nullopt;
  return own_values(tensor);
}

}  // namespace lockstep::detail
