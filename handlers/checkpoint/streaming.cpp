#include <lockstep/handlers/checkpoint/streaming.h>

#include <algorithm>

#include <ATen/ops/from_blob.h>

namespace lockstep::detail {

void stream_part(const World& world, const std::string& name, const Snapshot::Part& part, int root, Draft& draft) {
  constexpr uint64_t kRoundBytes = uint64_t{16} << 20U;
  constexpr uint64_t kLeastPiece = uint64_t{64} << 10U;
  const int senders = part.kind == PartKind::Replicated ? 1 : world.size();
  const uint64_t piece_bytes = std::max(kRoundBytes / senders, kLeastPiece);
  const uint64_t own_bytes = world.rank() < senders ? piece_bytes : 0;
  const World ranks = world.labelled("a part of the checkpoint");
  EncodedSafetensors encoded(part.file);
  const uint64_t longest = ranks.all_reduce(encoded.size(), ReduceOp::Max);
  std::string own;
  for (uint64_t sent = 0; sent < longest; sent += piece_bytes) {
    own.clear();
    for (std::string_view next; own.size() < own_bytes && !(next = encoded.next(own_bytes - own.size())).empty();)
      own += next;
    const std::vector<at::Tensor> pieces = ranks.gather(at::from_blob(own.data(), {std::ssize(own)}, at::kByte), root);
    for (int rank = 0; rank < senders && !pieces.empty(); ++rank)
      draft.append(name, part.kind, rank,
                   {static_cast<const char*>(pieces[rank].const_data_ptr()), pieces[rank].nbytes()});
  }
}

}  // namespace lockstep::detail
