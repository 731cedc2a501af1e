#include <lockstep/handlers/checkpoint/difference.h>

#include <algorithm>

#include <lockstep/core/deferred_tensor.h>
#include <lockstep/core/log.h>
#include <lockstep/core/tensor_text.h>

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

}  // namespace

bool warn_if_ranks_differ(const World& world, const std::string& object, const Safetensors& state) {
  if (world.size() == 1) return false;
  const World ranks = world.labelled("the comparison of shared state");
  const Safetensors own = hashes_of(state);
  const Safetensors first = decode_safetensors(ranks.broadcast(EncodedSafetensors(own).bytes()));
  const auto differing = std::ranges::find_if(own.metadata, [&](const auto& entry) {
    return first.metadata.contains(entry.first) && first.metadata.at(entry.first) != entry.second;
  });
  const int rank = ranks.all_reduce(differing == own.metadata.end() ? ranks.size() : ranks.rank(), ReduceOp::Min);
  if (rank == ranks.size()) return false;
  const std::string entry = ranks.broadcast(ranks.rank() == rank ? differing->first : "", rank);
  if (ranks.rank() == 0) {
    log::warning(
        quote(object), " is tracked as shared, but its ", quote(entry), " differs between rank 0 and rank ", rank,
        ". A resume gives every rank that of rank 0. To keep each rank's own, pass lockstep::per_rank to track()");
  }
  return true;
}

}  // namespace lockstep::detail
