#include <lockstep/distributed/backends/two_level.h>

#include <algorithm>
#include <map>

namespace lockstep::detail {
namespace {

class TwoLevelCollectives final : public Collectives {
 public:
  TwoLevelCollectives(Collectives& everyone, NodeCollectives& node, Layout layout, const OverNetwork& over_network)
      : Collectives(everyone.rank(), everyone.size()),
        everyone_(everyone),
        node_(node),
        layout_(std::move(layout)),
        rail_count_(std::ranges::max(layout_.local_rank_of_rank) + 1) {
    for (int rail = node.rank(); rail < rail_count_; rail += node.size()) {
      std::vector<int> carriers;
      carriers.reserve(layout_.ranks_of_node.size());
      for (const std::vector<int>& ranks : layout_.ranks_of_node) carriers.push_back(ranks[rail % ranks.size()]);
      own_rails_.emplace(rail, over_network(carriers));
    }
  }

  void all_reduce(const Buffer& buffer, Reduction reduction) override {
    const std::vector<Segments> rails = cut_evenly(buffer);
    const std::vector<Segments> loads = by_carrier(rails);
    node_.reduce_segments(loads, reduction);
    for (const auto& [rail, carriers] : own_rails_) carriers->all_reduce(rails[rail].front(), second_stage(reduction));
    node_.share_segments(loads);
  }

  void broadcast(const Buffer& buffer, int root) override {
    const int root_node = layout_.node_of_rank[root];
    const std::vector<Segments> rails = cut_evenly(buffer);
    if (own_node() == root_node) node_.broadcast(buffer, layout_.local_rank_of_rank[root]);
    for (const auto& [rail, carriers] : own_rails_) carriers->broadcast(rails[rail].front(), root_node);
    if (own_node() != root_node) node_.share_segments(by_carrier(rails));
  }

  void reduce_scatter(const Buffer& whole, const Partition& parts, Reduction reduction) override {
    const std::vector<Segments> rails = cut_by_owner(whole, parts);
    node_.reduce_segments(by_carrier(rails), reduction);
    for (const auto& [rail, carriers] : own_rails_) {
      const auto [packed, by_node] = room_for(rails[rail]);
      for (int node = 0; node < by_node.parts(); ++node) rails[rail][node].copy_to(by_node.part_of(packed, node).data);
      carriers->reduce_scatter(packed, by_node, second_stage(reduction));
      rails[rail][own_node()].copy_from(by_node.part_of(packed, own_node()).data);
    }
  }

  void all_gather(const Buffer& whole, const Partition& parts) override {
    const std::vector<Segments> rails = cut_by_owner(whole, parts);
    for (const auto& [rail, carriers] : own_rails_) {
      const auto [packed, by_node] = room_for(rails[rail]);
      rails[rail][own_node()].copy_to(by_node.part_of(packed, own_node()).data);
      carriers->all_gather(packed, by_node);
      for (int node = 0; node < by_node.parts(); ++node) {
        if (node != own_node()) rails[rail][node].copy_from(by_node.part_of(packed, node).data);
      }
    }
    node_.share_segments(by_carrier(rails));
  }

  // Each byte of these has one destination, so a detour through the rails would save nothing.
  void gather(const Buffer& own, const Buffer& whole, const Partition& parts, int root) override {
    everyone_.gather(own, whole, parts, root);
  }

  void scatter(const Buffer& own, const Buffer& whole, const Partition& parts, int root) override {
    everyone_.scatter(own, whole, parts, root);
  }

 private:
  /// The first stage of a mean has already divided by the number of all ranks.
  static Reduction second_stage(Reduction reduction) {
    return {reduction.op == ReduceOp::Mean ? ReduceOp::Sum : reduction.op};
  }

  [[nodiscard]] int own_node() const { return layout_.node_of_rank[rank()]; }

  /// One segment for each rail.
  [[nodiscard]] std::vector<Segments> cut_evenly(const Buffer& buffer) const {
    const Partition parts = split_evenly(buffer, rail_count_);
    std::vector<Segments> rails(rail_count_);
    for (int rail = 0; rail < rail_count_; ++rail) rails[rail] = {parts.part_of(buffer, rail)};
    return rails;
  }

  /// A rail has the parts of the ranks of that local rank: one segment for each node, which is empty for a small one.
  [[nodiscard]] std::vector<Segments> cut_by_owner(const Buffer& whole, const Partition& parts) const {
    std::vector<Segments> rails(rail_count_, Segments(layout_.node_count(), whole.slice(0, 0)));
    for (int owner = 0; owner < size(); ++owner)
      rails[layout_.local_rank_of_rank[owner]][layout_.node_of_rank[owner]] = parts.part_of(whole, owner);
    return rails;
  }

  /// What each rank of this node carries.
  [[nodiscard]] std::vector<Segments> by_carrier(const std::vector<Segments>& rails) const {
    std::vector<Segments> loads(node_.size());
    for (int rail = 0; rail < rail_count_; ++rail)
      std::ranges::copy(rails[rail], std::back_inserter(loads[rail % node_.size()]));
    return loads;
  }

  /// Contiguous memory for a rail's segments, as a back end needs it.
  std::pair<Buffer, Partition> room_for(const Segments& rail) {
    std::vector<int64_t> lengths(rail.size());
    std::ranges::transform(rail, lengths.begin(), &Buffer::count);
    Partition parts = Partition::of_lengths(lengths);
    const size_t bytes = parts.total() * rail.front().element_size();
    if (packed_.size() < bytes) packed_.resize(bytes);
    return {Buffer{packed_.data(), parts.total(), rail.front().type}, std::move(parts)};
  }

  Collectives& everyone_;
  NodeCollectives& node_;
  Layout layout_;
  int rail_count_;

  /// On a small node a rank carries several. All take them in rising order, so none waits in a circle.
  std::map<int, std::unique_ptr<Collectives>> own_rails_;
  std::vector<std::byte> packed_;
};

}  // namespace

std::unique_ptr<Collectives> make_two_level_collectives(Collectives& everyone, NodeCollectives& node, Layout layout,
                                                        const OverNetwork& over_network) {
  return std::make_unique<TwoLevelCollectives>(everyone, node, std::move(layout), over_network);
}

}  // namespace lockstep::detail
