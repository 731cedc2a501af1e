#include <lockstep/distributed/backends/network.h>

namespace lockstep::detail {
namespace {

/// Bounds the memory that holds other ranks' parts during a reduction.
constexpr int64_t kScratchBytes = int64_t{8} << 20U;

class NetworkCollectives final : public Collectives {
 public:
  NetworkCollectives(std::shared_ptr<Link> link, std::vector<int> members, int rank, int tag)
      : Collectives(rank, static_cast<int>(members.size())),
        link_(std::move(link)),
        members_(std::move(members)),
        tag_(tag) {
    // Each rank starts with its next neighbour, so that they do not all address the same one at once.
    for (int step = 1; step < size(); ++step) peers_.push_back((rank + step) % size());
  }

  void all_gather(const Buffer& whole, const Partition& parts) override {
    for (const int peer : peers_) {
      send(peer, parts.part_of(whole, rank()));
      receive(peer, parts.part_of(whole, peer));
    }
    exchange();
  }

  void reduce_scatter(const Buffer& whole, const Partition& parts, Reduction reduction) override {
    const int64_t piece = std::min(parts.longest(), kScratchBytes / size() / whole.element_size());
    const int64_t piece_bytes = piece * whole.element_size();
    if (std::cmp_less(scratch_.size(), piece_bytes * size())) scratch_.resize(piece_bytes * size());

    std::vector<const std::byte*> sources(size());
    for (int64_t first = 0; first < parts.longest(); first += piece) {
      const Buffer own = parts.part_of(whole, rank()).slice(first, piece);
      sources[rank()] = own.data;
      for (const int peer : peers_) {
        const Buffer landing{scratch_.data() + peer * piece_bytes, own.count, own.type};
        sources[peer] = landing.data;
        send(peer, parts.part_of(whole, peer).slice(first, piece));
        receive(peer, landing);
      }
      exchange();
      reduce_into(own, sources, reduction);
    }
  }

  void gather(const Buffer& own, const Buffer& whole, const Partition& parts, int root) override {
    if (rank() == root) {
      parts.part_of(whole, root).copy_from(own.data);
      for (const int peer : peers_) receive(peer, parts.part_of(whole, peer));
    } else {
      send(root, own);
    }
    exchange();
  }

  void scatter(const Buffer& own, const Buffer& whole, const Partition& parts, int root) override {
    if (rank() == root) {
      parts.part_of(whole, root).copy_to(own.data);
      for (const int peer : peers_) send(peer, parts.part_of(whole, peer));
    } else {
      receive(root, own);
    }
    exchange();
  }

 private:
  void send(int peer, const Buffer& buffer) {
    if (buffer.count > 0) sends_.push_back({members_[peer], buffer});
  }

  void receive(int peer, const Buffer& buffer) {
    if (buffer.count > 0) receives_.push_back({members_[peer], buffer});
  }

  void exchange() {
    if (!sends_.empty() || !receives_.empty()) link_->exchange(sends_, receives_, tag_);
    sends_.clear();
    receives_.clear();
  }

  std::shared_ptr<Link> link_;
  std::vector<int> members_;
  int tag_;
  std::vector<int> peers_;
  std::vector<Transfer> sends_;
  std::vector<Transfer> receives_;
  std::vector<std::byte> scratch_;
};

}  // namespace

std::unique_ptr<Collectives> make_network_collectives(std::shared_ptr<Link> link, std::vector<int> members, int rank,
                                                      int tag) {
  return std::make_unique<NetworkCollectives>(std::move(link), std::move(members), rank, tag);
}

}  // namespace lockstep::detail
