#include <lockstep/launch/nodes/probation.h>

#include <algorithm>

#include <lockstep/launch/output.h>

namespace lockstep::launch {

/// A job that has never worked would only wait in vain for other nodes.
bool Probation::can_spare_a_node() const {
  return has_ever_progressed_ || std::ranges::count_if(roster_.nodes, &Node::is_ready) >= options_.least_nodes;
}

/// The oldest go first, unless the user has numbered them. Doubted ones go only if the job needs them, but for one each
/// time that it has made progress.
std::vector<Node*> Probation::choose_nodes(bool is_first) {
  const auto order = [&](const Node& node) { return options_.node_rank ? node.number : node.trust == Trust::Doubted; };
  roster_.nodes.sort([&](const Node& left, const Node& right) { return order(left) < order(right); });
  std::vector<Node*> chosen;
  bool may_try = std::exchange(may_try_doubted_, false);
  for (Node& node : roster_.nodes) {
    if (!node.is_ready()) continue;
    const auto ready = 1 + std::ssize(chosen);
    if (ready < options_.nodes &&
        (node.trust != Trust::Doubted || std::exchange(may_try, false) || ready < options_.least_nodes)) {
      chosen.push_back(&node);
    } else if (node.stage == Stage::Ended || is_first) {
      roster_.keep_as_spare(node);
    }
  }
  return chosen;
}

bool Probation::turn_away_wrong_commands() {
  bool has_blamed = false;
  for (Node& node : roster_.nodes) {
    if (node.stage != Stage::Ended || !node.ending.is_final || node.trust == Trust::Proven) continue;
    if (!can_spare_a_node()) break;
    node.dismiss(node.ending.status, "this node's command has a mistake, so the job goes on without it");
    has_blamed = true;
  }
  return has_blamed;
}

void Probation::note_progress() {
  has_ever_progressed_ = may_try_doubted_ = true;
  for (Node& node : roster_.nodes) {
    if (node.stage == Stage::Ended) node.trust = Trust::Proven;
  }
}

bool Probation::blame_new_nodes(Fault own_fault) {
  if (!can_spare_a_node()) return false;
  Fault of_proven = own_fault;
  Fault of_suspects = Fault::None;
  std::vector<Node*> suspects;
  for (Node& node : roster_.nodes) {
    if (node.stage != Stage::Ended) continue;
    if (node.trust != Trust::Proven) suspects.push_back(&node);
    Fault& worst_of_its_kind = node.trust == Trust::Proven ? of_proven : of_suspects;
    worst_of_its_kind = std::max(worst_of_its_kind, node.ending.fault);
  }
  // A crash or a freeze is the node's own. An error may be about another node, as when the ranks' data differ.
  const Fault worst = std::max(of_proven, of_suspects);
  if (worst == Fault::None || of_proven == Fault::Crashed || (worst == Fault::Froze && of_suspects != worst))
    return false;
  const bool is_clear = worst != Fault::Threw && of_proven != worst;

  bool has_blamed = false;
  for (Node* node : suspects) {
    const bool is_at_fault = node->ending.fault == worst && node->trust != Trust::Founder;
    const bool is_doubted = node->trust == Trust::Doubted;
    const bool is_out = is_clear ? is_at_fault : suspects.size() == 1 && (is_at_fault || is_doubted);
    if (!is_out && (is_clear || is_doubted)) continue;
    has_blamed = true;
    node->trust = Trust::Doubted;
    say(detail::concat("the job has not trained with node ", node->number,
                       is_out ? ", so it turns that away" : " yet, so it will try that again by itself"));
    if (is_out) node->dismiss(kExitFailure, "the job could not train with this node, and goes on without it");
  }
  return has_blamed;
}

}  // namespace lockstep::launch
