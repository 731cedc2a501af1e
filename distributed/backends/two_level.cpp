#include <lockstep/distributed/backends/two_level.h>

#include <algorithm>

namespace lockstep::detail {
namespace {

class TwoLevelCollectives final : public Collectives {
 public:
  TwoLevelCollectives(Levels levels, Layout layout)
      : Collectives(levels.everyone->rank(), levels.everyone->size()),
        levels_(std::move(levels)),
        layout_(std::move(layout)),
        node_(layout_.node_of_rank[rank()]),
        consecutive_(std::ranges::is_sorted(layout_.node_of_rank)) {}

  void all_reduce(const Buffer& buffer, Reduction reduction) override {
    levels_.node->reduce(buffer, reduction, 0);
    if (levels_.leaders) levels_.leaders->all_reduce(buffer, second_stage(reduction));
    levels_.node->broadcast(buffer, 0);
  }

  void reduce_scatter(const Buffer& whole, const Partition& parts, Reduction reduction) override {
    if (!consecutive_) {
      all_reduce(whole, reduction);
      return;
    }
    const Partition by_node = parts_by_node(parts);
    levels_.node->reduce(whole, reduction, 0);
    if (levels_.leaders) levels_.leaders->reduce_scatter(whole, by_node, second_stage(reduction));
    levels_.node->scatter(parts.part_of(whole, rank()), by_node.part_of(whole, node_), parts_in_node(parts), 0);
  }

  void all_gather(const Buffer& whole, const Partition& parts) override {
    if (!consecutive_) {
      levels_.everyone->all_gather(whole, parts);
      return;
    }
    const Partition by_node = parts_by_node(parts);
    levels_.node->gather(parts.part_of(whole, rank()), by_node.part_of(whole, node_), parts_in_node(parts), 0);
    if (levels_.leaders) levels_.leaders->all_gather(whole, by_node);
    levels_.node->broadcast(whole, 0);
  }

  void broadcast(const Buffer& buffer, int root) override {
    const int root_node = layout_.node_of_rank[root];
    if (node_ == root_node) levels_.node->broadcast(buffer, layout_.local_rank_of_rank[root]);
    if (levels_.leaders) levels_.leaders->broadcast(buffer, root_node);
    if (node_ != root_node) levels_.node->broadcast(buffer, 0);
  }

  // Each byte of these has one destination, so a detour through the leaders would save nothing.
  void gather(const Buffer& own, const Buffer& whole, const Partition& parts, int root) override {
    levels_.everyone->gather(own, whole, parts, root);
  }

  void scatter(const Buffer& own, const Buffer& whole, const Partition& parts, int root) override {
    levels_.everyone->scatter(own, whole, parts, root);
  }

 private:
  /// The first stage of a mean has already divided by the number of all ranks.
  static Reduction second_stage(Reduction reduction) {
    return {reduction.op == ReduceOp::Mean ? ReduceOp::Sum : reduction.op};
  }

  [[nodiscard]] Partition parts_by_node(const Partition& parts) const {
    std::vector<int64_t> lengths(layout_.node_count());
    for (int member = 0; member < size(); ++member) lengths[layout_.node_of_rank[member]] += parts.length(member);
    return Partition::of_lengths(lengths);
  }

  [[nodiscard]] Partition parts_in_node(const Partition& parts) const {
    std::vector<int64_t> lengths;
    for (const int neighbour : layout_.ranks_of_node[node_]) lengths.push_back(parts.length(neighbour));
    return Partition::of_lengths(lengths);
  }

  Levels levels_;
  Layout layout_;
  int node_;
  bool consecutive_;  ///< Whether each node's ranks, and so its parts, lie side by side.
};

}  // namespace

std::unique_ptr<Collectives> make_two_level_collectives(Levels levels, Layout layout) {
  return std::make_unique<TwoLevelCollectives>(std::move(levels), std::move(layout));
}

}  // namespace lockstep::detail
