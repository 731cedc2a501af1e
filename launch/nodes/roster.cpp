#include <lockstep/launch/nodes/roster.h>

#include <algorithm>

#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/launch/output.h>

namespace lockstep::launch {

using detail::concat;
using Kind = NodeMessage::Kind;

std::optional<Failure> Roster::failure_elsewhere() {
  attend(/*has_ranks=*/true);
  if (outcome.news.empty()) return std::nullopt;
  Failure failure = std::move(outcome.news.front());
  outcome.news.pop_front();
  return failure;
}

void Roster::wait_a_moment() {
  std::vector<int> descriptors = door ? door->descriptors() : std::vector<int>();
  for (const Node& node : nodes) descriptors.push_back(node.link.socket().get());
  write_queued();
  detail::wait_readable(descriptors, Seconds(0.1));
  attend(/*has_ranks=*/false);
  for (const Failure& failure : std::exchange(outcome.news, {})) say(failure.report);
}

int Roster::count(Stage stage) const {
  return static_cast<int>(std::ranges::count(nodes, stage, &Node::stage));
}

void Roster::keep_as_spare(Node& node) const {
  node.stage = Stage::Arrived;
  const std::string reason = node.trust == Trust::Doubted
                                 ? "the job goes on without this node for now, and will try it again"
                                 : concat("the job has its ", options_.nodes, " nodes, so this one waits as a spare");
  node.link.send({Kind::Notice, {}, reason});
}

/// Takes in new connections, messages and losses.
void Roster::attend(bool has_ranks) {
  if (door) {
    for (detail::Channel& channel : door->admit()) nodes.push_back({NodeLink(options_, std::move(channel))});
  }
  for (auto node = nodes.begin(); node != nodes.end();) {
    while (const std::optional<NodeMessage> message = node->link.receive()) hear(*node, *message);
    const std::optional<std::string> loss = node->link.loss(has_ranks);
    if (loss && node->stage == Stage::Running) spread({concat("node ", node->number, ' ', *loss), true}, &*node);
    if (loss && (node->stage == Stage::Running || node->stage == Stage::Ended)) outcome.has_lost_node = true;
    node = loss ? nodes.erase(node) : std::next(node);
  }
}

void Roster::hear(Node& node, const NodeMessage& message) {
  const std::vector<int>& numbers = message.numbers;
  if (node.stage == Stage::Admitted && message.kind == Kind::Hello) {
    if (numbers[0] < 1) return node.dismiss(kExitUsage, "a node needs a rank");
    node.stage = Stage::Arrived;
    node.ranks = numbers[0];
    node.nodes = numbers[1];
    node.number = numbers[2];
    node.next = {message.text, numbers[3]};
    latest_arrival = std::chrono::steady_clock::now();
    if (!has_room()) keep_as_spare(node);
  }
  if (node.stage != Stage::Running) return;
  if (message.kind == Kind::Failed) spread({message.text}, &node);
  if (message.kind == Kind::Ended) note_ending(node, numbers);
  if (message.kind == Kind::Leaving && !std::exchange(node.is_leaving, true)) {
    say(concat("node ", node.number, " is leaving"));
    outcome.has_lost_node = true;
  }
}

void Roster::note_ending(Node& node, const std::vector<int>& numbers) {
  const int status = numbers[0];
  node.ending = {status, static_cast<Fault>(std::min(numbers[1], static_cast<int>(Fault::Crashed))), numbers[2] != 0};
  node.stage = node.is_leaving ? Stage::Dismissed : Stage::Ended;
  if (outcome.status == kExitSuccess) outcome.status = status;
  if (is_failure(status)) {
    if (!outcome.has_failed) spread({concat("the ranks of node ", node.number, " have ended")}, &node);
  } else if (node.ending.is_final) {
    outcome.has_finished_node = true;
    node.dismiss(status);
  }
}

/// The members are told of the first failure, and of each loss, which ends their ranks sooner.
void Roster::spread(const Failure& failure, const Node* origin) {
  if (origin != nullptr) outcome.news.push_back(failure);
  if (std::exchange(outcome.has_failed, true) && !failure.is_loss) return;
  for (Node& node : nodes) {
    if (node.stage == Stage::Running && &node != origin)
      node.link.send({Kind::Failed, {failure.is_loss ? 1 : 0}, failure.report});
  }
}

}  // namespace lockstep::launch
