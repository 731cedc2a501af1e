#include <lockstep/launch/elastic/probation.h>

#include <algorithm>

namespace lockstep::launch {

std::vector<Trust> judge_failure(const std::vector<Party>& parties) {
  const Fault worst = std::ranges::max(parties, {}, &Party::fault).fault;
  const auto has_worst = [&](bool is_proven) {
    return std::ranges::any_of(parties, [&](const Party& party) {
      return party.fault == worst && (party.trust == Trust::Proven) == is_proven;
    });
  };
  // A crash or a freeze is the node's own. An error may be about another node, as when the ranks' data differ.
  const bool is_old_nodes = worst == Fault::None || (worst == Fault::Crashed && has_worst(true)) ||
                            (worst == Fault::Froze && !has_worst(false));
  const bool is_clear = worst != Fault::Threw && !has_worst(true);
  const bool has_one_suspect = std::ranges::count(parties, Trust::Proven, &Party::trust) + 1 == std::ssize(parties);

  std::vector<Trust> left;
  for (const auto& [trust, fault] : parties) {
    const bool is_at_fault = fault == worst && trust != Trust::Founder;
    if (trust == Trust::Proven || is_old_nodes) {
      left.push_back(trust);
    } else if (is_clear) {
      left.push_back(is_at_fault ? Trust::Forfeited : trust);
    } else {
      left.push_back(has_one_suspect && (is_at_fault || trust == Trust::Doubted) ? Trust::Forfeited : Trust::Doubted);
    }
  }
  return left;
}

}  // namespace lockstep::launch
