#include <lockstep/distributed/backends/network.h>

namespace lockstep::detail {

DirectCollectives::DirectCollectives(Peers peers)
    : Collectives(peers.rank, static_cast<int>(peers.members.size())), peers_(std::move(peers)) {
  // Each rank starts with its next neighbour, so that they do not all address the same one at once.
  for (int step = 1; step < size(); ++step) others_.push_back((rank() + step) % size());
}

void DirectCollectives::all_gather(const Buffer& whole, const Partition& parts) {
  for (const int peer : others_) {
    send(peer, parts.part_of(whole, rank()));
    receive(peer, parts.part_of(whole, peer));
  }
  exchange();
}

void DirectCollectives::reduce_scatter(const Buffer& whole, const Partition& parts, Reduction reduction) {
  constexpr int64_t kScratchBytes = int64_t{8} << 20U;
  const int64_t piece = std::min(parts.longest(), kScratchBytes / size() / whole.element_size());
  const Buffer landings = scratch(piece * size(), whole.type);
  std::vector<const std::byte*> sources(size());
  for (int64_t first = 0; first < parts.longest(); first += piece) {
    const Buffer own = parts.part_of(whole, rank()).slice(first, piece);
    sources[rank()] = own.data;
    for (const int peer : others_) {
      const Buffer landing = landings.slice(peer * piece, own.count);
      sources[peer] = landing.data;
      send(peer, parts.part_of(whole, peer).slice(first, piece));
      receive(peer, landing);
    }
    exchange();
    reduce_into(own, sources, reduction);
  }
}

void DirectCollectives::gather(const Buffer& own, const Buffer& whole, const Partition& parts, int root) {
  if (rank() == root) {
    parts.part_of(whole, root).copy_from(own.data);
    for (const int peer : others_) receive(peer, parts.part_of(whole, peer));
  } else {
    send(root, own);
  }
  exchange();
}

void DirectCollectives::scatter(const Buffer& own, const Buffer& whole, const Partition& parts, int root) {
  if (rank() == root) {
    parts.part_of(whole, root).copy_to(own.data);
    for (const int peer : others_) send(peer, parts.part_of(whole, peer));
  } else {
    receive(root, own);
  }
  exchange();
}

void DirectCollectives::all_to_all(const Buffer& sent, const Partition& by_receiver, const Buffer& received,
                                   const Partition& by_sender, int64_t /*longest*/) {
  by_sender.part_of(received, rank()).copy_from(by_receiver.part_of(sent, rank()).data);
  for (const int peer : others_) {
    send(peer, by_receiver.part_of(sent, peer));
    receive(peer, by_sender.part_of(received, peer));
  }
  exchange();
}

Buffer DirectCollectives::scratch(int64_t count, c10::ScalarType type) {
  const size_t bytes = count * c10::elementSize(type);
  if (scratch_.size() < bytes) scratch_.resize(bytes);
  return {scratch_.data(), count, type};
}

void DirectCollectives::send(int peer, const Buffer& buffer) {
  if (buffer.count > 0) sends_.push_back({peers_.members[peer], buffer});
}

void DirectCollectives::receive(int peer, const Buffer& buffer) {
  if (buffer.count > 0) receives_.push_back({peers_.members[peer], buffer});
}

void DirectCollectives::exchange() {
  if (!sends_.empty() || !receives_.empty()) peers_.link->exchange(sends_, receives_, peers_.tag);
  sends_.clear();
  receives_.clear();
}

}  // namespace lockstep::detail
