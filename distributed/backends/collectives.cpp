#include <lockstep/distributed/backends/collectives.h>

namespace lockstep::detail {

Partition Collectives::split_evenly(const Buffer& buffer, int parts) {
  constexpr int64_t kLeastPartBytes = 4096;  // Smaller parts would only add messages.
  return Partition::even(buffer.count, parts, kLeastPartBytes / buffer.element_size());
}

void Collectives::all_reduce(const Buffer& buffer, Reduction reduction) {
  const Partition parts = split_evenly(buffer, size_);
  reduce_scatter(buffer, parts, reduction);
  all_gather(buffer, parts);
}

void Collectives::broadcast(const Buffer& buffer, int root) {
  const Partition parts = split_evenly(buffer, size_);
  scatter(parts.part_of(buffer, rank_), buffer, parts, root);
  all_gather(buffer, parts);
}

void Collectives::reduce(const Buffer& buffer, Reduction reduction, int root) {
  const Partition parts = split_evenly(buffer, size_);
  reduce_scatter(buffer, parts, reduction);
  gather(parts.part_of(buffer, rank_), buffer, parts, root);
}

void Collectives::barrier() {
  std::vector<std::byte> tokens(size_);
  all_gather(Buffer::of_bytes(tokens.data(), tokens.size()), Partition::even(size_, size_));
}

}  // namespace lockstep::detail
