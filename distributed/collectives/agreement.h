#pragma once

#include <optional>
#include <string>
#include <vector>

#include <lockstep/distributed/world.h>

namespace lockstep::detail {

struct Dissent {
  int rank;
  std::string text;
  std::string text_of_rank_zero;
};

/// The first rank whose `text` differs from rank 0's, if one does. A collective.
inline std::optional<Dissent> find_dissent(const World& world, std::string_view text) {
  const std::vector<std::string> texts = world.all_gather(text);
  for (int rank = 1; rank < world.size(); ++rank) {
    if (texts[rank] != texts.front()) return Dissent{rank, texts[rank], texts.front()};
  }
  return std::nullopt;
}

}  // namespace lockstep::detail
