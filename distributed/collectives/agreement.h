#pragma once

#include <optional>
#include <string>

#include <lockstep/distributed/world.h>

namespace lockstep::detail {

/// An attachment that finds out whether all ranks have the same value.
struct Consensus {
  uint64_t value;
  bool differs = false;

  void take_in(const Consensus& higher) { differs = differs || higher.differs || value != higher.value; }
};

struct Dissent {
  int rank;
  std::string text;
  std::string text_of_rank_zero;
};

/// The first rank whose `text` differs from rank 0's, if one does. A collective.
std::optional<Dissent> find_dissent(const World& world, std::string_view text);

}  // namespace lockstep::detail
