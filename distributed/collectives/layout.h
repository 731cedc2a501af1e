#pragma once

#include <map>
#include <numeric>
#include <vector>

namespace lockstep::detail {

inline std::vector<int> all_ranks(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

/// Which ranks of a group share a node. Nodes are numbered from 0 in the order of their lowest ranks.
struct Layout {
  std::vector<int> node_of_rank;
  std::vector<int> local_rank_of_rank;
  std::vector<std::vector<int>> ranks_of_node;

  /// From anything that is equal exactly for the ranks of one node.
  template <class Identity>
  explicit Layout(const std::vector<Identity>& identity_of_rank) {
    std::map<Identity, int> numbers;
    for (const Identity& identity : identity_of_rank) {
      const auto [entry, is_new] = numbers.try_emplace(identity, node_count());
      if (is_new) ranks_of_node.emplace_back();
      std::vector<int>& neighbours = ranks_of_node[entry->second];
      local_rank_of_rank.push_back(static_cast<int>(neighbours.size()));
      neighbours.push_back(static_cast<int>(node_of_rank.size()));
      node_of_rank.push_back(entry->second);
    }
  }

  [[nodiscard]] int node_count() const { return static_cast<int>(ranks_of_node.size()); }

  /// The ranks of `rank`'s node, itself included.
  [[nodiscard]] const std::vector<int>& neighbours_of(int rank) const { return ranks_of_node[node_of_rank[rank]]; }
};

}  // namespace lockstep::detail
