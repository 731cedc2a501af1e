#include <array>

#include <lockstep/distributed/backends/network.h>

namespace lockstep::detail {
namespace {

/// Back ends count in `int`, and some of their algorithms copy all that they are given.
constexpr int64_t kMostNativeBytes = int64_t{1} << 30U;

/// A reduce-scatter or an all-gather that is made of an all-to-all needs a second buffer of the whole size.
constexpr int64_t kMostStagedBytes = int64_t{32} << 20U;

/// Back ends do not agree on NaN in a minimum or on overflow in short integers, and round 16-bit floats at each rank.
bool is_plain_sum(c10::ScalarType type, Reduction reduction) {
  return (reduction.op == ReduceOp::Sum || reduction.op == ReduceOp::Mean) &&
         (type == c10::kFloat || type == c10::kDouble || type == c10::kInt || type == c10::kLong);
}

void divide_if_mean(const Buffer& sums, Reduction reduction) {
  if (reduction.op == ReduceOp::Mean) reduce_into(sums, std::array<const std::byte*, 1>{sums.data}, reduction);
}

/// Each choice depends only on what all ranks know, so they all make the same.
class NativeCollectives final : public DirectCollectives {
 public:
  using DirectCollectives::DirectCollectives;

  void all_reduce(const Buffer& buffer, Reduction reduction) override {
    if (!is_plain_sum(buffer.type, reduction)) return DirectCollectives::all_reduce(buffer, reduction);
    in_pieces(buffer, [&](const Buffer& piece) { communicator().all_reduce_sum(piece); });
    divide_if_mean(buffer, reduction);
  }

  void broadcast(const Buffer& buffer, int root) override {
    in_pieces(buffer, [&](const Buffer& piece) { communicator().broadcast(piece, root); });
  }

  void reduce_scatter(const Buffer& whole, const Partition& parts, Reduction reduction) override {
    const Buffer own = parts.part_of(whole, rank());
    if (fits(whole) && is_plain_sum(whole.type, reduction) && communicator().reduce_scatter_sum(whole, parts))
      return divide_if_mean(own, reduction);
    if (!suits_all_to_all(whole, parts)) return DirectCollectives::reduce_scatter(whole, parts, reduction);
    const Partition by_sender = Partition::of_lengths(std::vector(size(), own.count));
    const Buffer terms = scratch(by_sender.total(), whole.type);
    communicator().all_to_all(whole, parts, terms, by_sender);
    std::vector<const std::byte*> sources(size());
    for (int peer = 0; peer < size(); ++peer) sources[peer] = by_sender.part_of(terms, peer).data;
    reduce_into(own, sources, reduction);
  }

  void all_gather(const Buffer& whole, const Partition& parts) override {
    if (fits(whole) && communicator().all_gather(whole, parts)) return;
    if (!suits_all_to_all(whole, parts)) return DirectCollectives::all_gather(whole, parts);
    const Buffer own = parts.part_of(whole, rank());
    const Partition by_receiver = Partition::of_lengths(std::vector(size(), own.count));
    const Buffer copies = scratch(by_receiver.total(), whole.type);
    for (int peer = 0; peer < size(); ++peer) by_receiver.part_of(copies, peer).copy_from(own.data);
    communicator().all_to_all(copies, by_receiver, whole, parts);
  }

  void all_to_all(const Buffer& sent, const Partition& by_receiver, const Buffer& received, const Partition& by_sender,
                  int64_t longest) override {
    if (longest == 0 || longest * size() * sent.element_size() > kMostNativeBytes)
      return DirectCollectives::all_to_all(sent, by_receiver, received, by_sender, longest);
    communicator().all_to_all(sent, by_receiver, received, by_sender);
  }

 private:
  Communicator& communicator() {
    if (communicator_ == nullptr) communicator_ = &peers().link->among(peers().members, rank());
    return *communicator_;
  }

  static bool fits(const Buffer& whole) { return whole.count > 0 && whole.bytes() <= kMostNativeBytes; }

  /// Between two ranks it would be one message each way too, and add copies and a hand-over to Gloo's thread.
  [[nodiscard]] bool suits_all_to_all(const Buffer& whole, const Partition& parts) const {
    return size() > 2 && whole.count > 0 && parts.longest() * size() * whole.element_size() <= kMostStagedBytes;
  }

  template <class Body>
  static void in_pieces(const Buffer& buffer, const Body& body) {
    const int64_t piece = kMostNativeBytes / buffer.element_size();
    for (int64_t first = 0; first < buffer.count; first += piece) body(buffer.slice(first, piece));
  }

  Communicator* communicator_ = nullptr;
};

}  // namespace

std::unique_ptr<DirectCollectives> make_native_collectives(Peers peers) {
  if (peers.members.size() == 1) return std::make_unique<DirectCollectives>(std::move(peers));
  return std::make_unique<NativeCollectives>(std::move(peers));
}

}  // namespace lockstep::detail
