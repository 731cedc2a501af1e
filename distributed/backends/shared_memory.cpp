#include <lockstep/distributed/backends/shared_memory.h>

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include <lockstep/distributed/backends/backoff.h>

namespace lockstep::detail {
namespace {

// A region is a page of control words and two slots. In each round, every rank writes to one of its own slots, all
// meet at the barrier, and then they read the others' slots. The next round uses the other slot, so it needs no second
// barrier: a rank returns to a slot only after a barrier that all entered after reading it.
constexpr int64_t kControlBytes = 4096;
constexpr int64_t kSlotBytes = int64_t{256} << 10U;  // Small enough to stay in the second-level cache.

/// Lives in the first rank's region, where all zeroes is its initial state.
struct Barrier {
  alignas(2 * kCacheLine) std::atomic<uint32_t> arrived;
  alignas(2 * kCacheLine) std::atomic<uint32_t> generation;
  std::atomic<uint32_t> sleepers;

  void wait(int ranks, bool has_own_core, const Health& health) {
    const uint32_t current = generation.load();
    if (std::cmp_equal(arrived.fetch_add(1) + 1, ranks)) {
      arrived.store(0, std::memory_order_relaxed);
      // Sequential consistency matters here: either this sees the sleeper, or the sleeper sees the new generation.
      generation.store(current + 1);
      if (sleepers.load() > 0) syscall(SYS_futex, &generation, FUTEX_WAKE, INT32_MAX, nullptr, nullptr, 0);
      return;
    }
    for (Backoff backoff(has_own_core); generation.load(std::memory_order_acquire) == current;) {
      if (backoff.spin()) continue;
      health.check();
      constexpr timespec kHealthPeriod{.tv_nsec = 50'000'000};
      sleepers.fetch_add(1);
      syscall(SYS_futex, &generation, FUTEX_WAIT, current, &kHealthPeriod, nullptr, 0);
      sleepers.fetch_sub(1);
    }
  }
};

static_assert(sizeof(Barrier) <= kControlBytes && std::atomic<uint32_t>::is_always_lock_free);

int64_t most_bytes(const std::vector<Segments>& by_rank) {
  int64_t most = 0;
  for (const Segments& segments : by_rank) {
    int64_t bytes = 0;
    for (const Buffer& segment : segments) bytes += segment.bytes();
    most = std::max(most, bytes);
  }
  return most;
}

/// Calls `visit(part, offset)` for the parts of `segments` that lie in a window of bytes, with their offsets in it.
template <class Visit>
void for_each_within(const Segments& segments, int64_t first, int64_t length, const Visit& visit) {
  int64_t start = -first;
  for (const Buffer& segment : segments) {
    const int64_t from = std::max<int64_t>(start, 0);
    const int64_t to = std::min(start + segment.bytes(), length);
    if (from < to)
      visit(segment.slice((from - start) / segment.element_size(), (to - from) / segment.element_size()), from);
    start += segment.bytes();
  }
}

class SharedMemoryCollectives final : public NodeCollectives {
 public:
  SharedMemoryCollectives(std::shared_ptr<Health> health, std::vector<std::shared_ptr<std::byte>> regions, int rank,
                          bool has_own_core)
      : NodeCollectives(rank, static_cast<int>(regions.size())),
        health_(std::move(health)),
        regions_(std::move(regions)),
        has_own_core_(has_own_core),
        sources_(size()) {}

  void all_gather(const Buffer& whole, const Partition& parts) override {
    collect(parts.part_of(whole, rank()), whole, parts, true);
  }

  void gather(const Buffer& own, const Buffer& whole, const Partition& parts, int root) override {
    if (rank() == root) parts.part_of(whole, root).copy_from(own.data);
    collect(own, whole, parts, rank() == root);
  }

  void broadcast(const Buffer& buffer, int root) override {
    std::vector<int64_t> lengths(size());
    lengths[root] = buffer.count;
    all_gather(buffer, Partition::of_lengths(lengths));
  }

  void scatter(const Buffer& own, const Buffer& whole, const Partition& parts, int root) override {
    const int64_t piece = lane_bytes() / own.element_size();
    for (int64_t first = 0; first < parts.longest(); first += piece, ++round_) {
      if (rank() == root) deal(whole, parts, first, piece);
      meet();
      if (rank() != root) own.slice(first, piece).copy_from(lane(root, rank()));
    }
    if (rank() == root) parts.part_of(whole, root).copy_to(own.data);
  }

  void reduce_scatter(const Buffer& whole, const Partition& parts, Reduction reduction) override {
    std::vector<Segments> by_rank(size());
    for (int peer = 0; peer < size(); ++peer) by_rank[peer] = {parts.part_of(whole, peer)};
    reduce_segments(by_rank, reduction);
  }

  void reduce_segments(const std::vector<Segments>& by_rank, Reduction reduction) override {
    for (int64_t first = 0, end = most_bytes(by_rank); first < end; first += lane_bytes(), ++round_) {
      for (int peer = 0; peer < size(); ++peer) {
        if (peer == rank()) continue;
        for_each_within(by_rank[peer], first, lane_bytes(),
                        [&](const Buffer& part, int64_t offset) { part.copy_to(lane(rank(), peer) + offset); });
      }
      meet();
      for_each_within(by_rank[rank()], first, lane_bytes(), [&](const Buffer& part, int64_t offset) {
        for (int peer = 0; peer < size(); ++peer) sources_[peer] = lane(peer, rank()) + offset;
        reduce_own(part, reduction);
      });
    }
  }

  void share_segments(const std::vector<Segments>& by_rank) override {
    if (size() == 1) return;
    for (int64_t first = 0, end = most_bytes(by_rank); first < end; first += kSlotBytes, ++round_) {
      for_each_within(by_rank[rank()], first, kSlotBytes,
                      [&](const Buffer& part, int64_t offset) { part.copy_to(slot(rank()) + offset); });
      meet();
      for (int peer = 0; peer < size(); ++peer) {
        if (peer == rank()) continue;
        for_each_within(by_rank[peer], first, kSlotBytes,
                        [&](const Buffer& part, int64_t offset) { part.copy_from(slot(peer) + offset); });
      }
    }
  }

  void all_reduce(const Buffer& buffer, Reduction reduction) override {
    // Having every rank reduce everything saves a barrier, but moves more between the cores.
    constexpr int64_t kSmallBytes = 4096;
    if (buffer.bytes() <= kSmallBytes) {
      buffer.copy_to(slot(rank()));
      meet();
      for (int peer = 0; peer < size(); ++peer) sources_[peer] = slot(peer);
      reduce_own(buffer, reduction);
      ++round_;
      return;
    }
    const int64_t piece = lane_bytes() * size() / buffer.element_size();
    for (int64_t first = 0; first < buffer.count; first += piece)
      all_reduce_in_lanes(buffer.slice(first, piece), reduction);
  }

 private:
  [[nodiscard]] std::byte* slot(int owner) const {
    return regions_[owner].get() + kControlBytes + round_ % 2 * kSlotBytes;
  }

  /// A slot can be divided into one lane for each reader.
  [[nodiscard]] int64_t lane_bytes() const { return kSlotBytes / size() / kCacheLine * kCacheLine; }
  [[nodiscard]] std::byte* lane(int owner, int reader) const { return slot(owner) + reader * lane_bytes(); }

  void meet() { reinterpret_cast<Barrier*>(regions_.front().get())->wait(size(), has_own_core_, *health_); }

  /// Puts a piece of each other rank's part in its lane.
  void deal(const Buffer& whole, const Partition& parts, int64_t first, int64_t piece) const {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank()) parts.part_of(whole, peer).slice(first, piece).copy_to(lane(rank(), peer));
    }
  }

  void reduce_own(const Buffer& own, Reduction reduction, std::span<std::byte* const> copies = {}) {
    sources_[rank()] = own.data;
    reduce_into(own, sources_, reduction, copies);
  }

  /// Each rank answers in the lanes that it has read, so a cache line changes hands twice rather than four times. After
  /// the second barrier a slot has no reader but its owner, so the round need not advance.
  void all_reduce_in_lanes(const Buffer& piece, Reduction reduction) {
    const Partition parts = Partition::even(piece.count, size(), kCacheLine / piece.element_size());
    deal(piece, parts, 0, parts.longest());
    meet();
    answers_.clear();
    for (int peer = 0; peer < size(); ++peer) {
      sources_[peer] = lane(peer, rank());
      if (peer != rank()) answers_.push_back(lane(peer, rank()));
    }
    reduce_own(parts.part_of(piece, rank()), reduction, answers_);
    meet();
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank()) parts.part_of(piece, peer).copy_from(lane(rank(), peer));
    }
  }

  void collect(const Buffer& own, const Buffer& whole, const Partition& parts, bool receives) {
    const int64_t piece = kSlotBytes / own.element_size();
    for (int64_t first = 0; first < parts.longest(); first += piece, ++round_) {
      own.slice(first, piece).copy_to(slot(rank()));
      meet();
      for (int peer = 0; receives && peer < size(); ++peer) {
        if (peer != rank()) parts.part_of(whole, peer).slice(first, piece).copy_from(slot(peer));
      }
    }
  }

  std::shared_ptr<Health> health_;
  std::vector<std::shared_ptr<std::byte>> regions_;
  bool has_own_core_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> answers_;
  int64_t round_ = 0;
};

}  // namespace

const size_t kStageRegionBytes = kControlBytes + 2 * kSlotBytes;

std::unique_ptr<NodeCollectives> make_shared_memory_collectives(std::shared_ptr<Health> health,
                                                                std::vector<std::shared_ptr<std::byte>> regions,
                                                                int rank, bool has_own_core) {
  return std::make_unique<SharedMemoryCollectives>(std::move(health), std::move(regions), rank, has_own_core);
}

}  // namespace lockstep::detail
