#include <lockstep/launch/node_meeting.h>

#include <array>
#include <map>

#include <lockstep/core/error.h>
#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/distributed/watchdog/channel.h>
#include <lockstep/launch/admission.h>
#include <lockstep/launch/endpoint.h>

namespace lockstep::launch {

using detail::Channel;
using detail::concat;
using detail::fail;

namespace {

using Clock = std::chrono::steady_clock;

// Once admitted, a node sends "lockstep-node NODES NODE_RANK RANKS", with a NODE_RANK of 0 to be given one. Node 0
// answers "lockstep-place FIRST_RANK WORLD_SIZE STORE_PORT NODE_RANK@STORE_ADDRESS", or with the text of an error.
constexpr std::string_view kGreeting = "lockstep-node";
constexpr std::string_view kAnswer = "lockstep-place";

// Each side's last line is kSucceeded, kDone, or the report of a failure, which follows kFinal if it is final.
constexpr std::string_view kSucceeded = "lockstep-succeeded";
constexpr std::string_view kDone = "lockstep-done";
constexpr std::string_view kFinal = "lockstep-final ";

// Before that, node 0 passes on a kSucceeded so.
constexpr std::string_view kOneSucceeded = "lockstep-one-succeeded";

constexpr const char* kHostHasGone = "node 0 went away before the job started";

template <size_t Count>
std::optional<std::array<int, Count>> parse_line(const std::string& line, std::string_view opening) {
  const std::vector<std::string> words = detail::split(line, ' ');
  std::array<int, Count> numbers{};
  if (words.size() != numbers.size() + 1 || words.front() != opening) return std::nullopt;
  for (size_t i = 0; i < numbers.size(); ++i) {
    const auto number = detail::parse_integer(words[i + 1]);
    if (!number || *number < 0 || *number > INT32_MAX / 2) return std::nullopt;
    numbers[i] = static_cast<int>(*number);
  }
  return numbers;
}

struct Guest {
  Channel channel;
  int ranks;
};

[[noreturn]] void turn_away(std::map<int, Guest>& guests, const std::string& reason) {
  for (auto& [node, guest] : guests) guest.channel.send(reason);
  fail(reason);
}

void receive_node(const Options& options, Channel channel, std::map<int, Guest>& guests) {
  const auto greeting = parse_line<3>(channel.receive(Seconds(5)).value_or(""), kGreeting);
  // A launcher that gave up may be started again.
  for (auto& [node, guest] : guests) static_cast<void>(guest.channel.receive());
  std::erase_if(guests, [](const auto& entry) { return !entry.second.channel.open(); });
  if (!greeting || std::ssize(guests) == options.nodes - 1) return;

  auto [nodes, node, ranks] = *greeting;
  while (!options.node_rank && (node == 0 || guests.contains(node))) ++node;
  if (nodes != options.nodes || node < 1 || node >= nodes || guests.contains(node)) {
    guests[-1].channel = std::move(channel);
    turn_away(guests, nodes != options.nodes
                          ? concat("node ", node, " has --nnodes ", nodes, ", but node 0 has ", options.nodes)
                          : concat("two launchers have --node-rank ", node));
  }
  guests[node] = {std::move(channel), ranks};
}

std::map<int, Guest> receive_nodes(const Options& options, Doorkeeper door) {
  std::map<int, Guest> guests;
  for (const auto start = Clock::now(); std::ssize(guests) < options.nodes - 1;) {
    if (Clock::now() - start > Seconds(options.join_timeout)) {
      std::vector<int> missing;
      for (int node = 1; node < options.nodes; ++node) {
        if (!guests.contains(node)) missing.push_back(node);
      }
      turn_away(guests,
                concat("node ", detail::join(missing, ", node "), " did not join within ", options.join_timeout, " s"));
    }
    detail::wait_readable(door.descriptors(), Seconds(0.2));
    for (Channel& channel : door.admit()) receive_node(options, std::move(channel), guests);
  }
  return guests;
}

NodeMeeting host(const Options& options, detail::Descriptor listener) {
  std::map<int, Guest> guests = receive_nodes(options, Doorkeeper(options, std::move(listener)));
  NodeMeeting meeting;
  Placement& placement = meeting.placement;
  placement = place_of_first_node(options, guests.empty() ? nullptr : &guests.begin()->second.channel.socket());
  for (const auto& [node, guest] : guests) placement.world_size += guest.ranks;

  int first_rank = options.ranks;
  for (auto& [node, guest] : guests) {
    guest.channel.send(concat(kAnswer, ' ', first_rank, ' ', placement.world_size, ' ', placement.store_port, ' ', node,
                              '@', placement.store_address));
    first_rank += guest.ranks;
    meeting.launchers[node] = std::move(guest.channel);
  }
  return meeting;
}

NodeMeeting visit(const Options& options, Channel channel) {
  const Seconds timeout(options.join_timeout);
  channel.send(concat(kGreeting, ' ', options.nodes, ' ', options.node_rank.value_or(0), ' ', options.ranks));
  const auto line = channel.receive(timeout);
  if (!line)
    fail(channel.open() ? concat("the other nodes did not join within ", options.join_timeout, " s") : kHostHasGone);
  const size_t at = line->find('@');
  const auto answer = parse_line<4>(line->substr(0, at), kAnswer);
  if (!answer || at == std::string::npos) fail(printable(line->substr(0, 1000)));
  NodeMeeting meeting;
  meeting.placement = {(*answer)[0], (*answer)[1], (*answer)[2], (*answer)[3], line->substr(at + 1)};
  meeting.launchers[0] = std::move(channel);
  return meeting;
}

}  // namespace

std::optional<std::string> NodeMeeting::receive_from(Channel& channel) {
  std::optional<std::string> line = channel.receive();
  has_finished_node_ = has_finished_node_ || line == kSucceeded || line == kOneSucceeded;
  return line;
}

std::optional<Failure> NodeMeeting::failure_elsewhere() {
  for (auto& [node, channel] : launchers) {
    const std::optional<std::string> line = receive_from(channel);
    if (line == kOneSucceeded || (!line && channel.open())) continue;
    const std::string news = line ? printable(*line) : concat("the launcher of node ", node, " has gone");
    launchers.erase(int{node});
    if (line == kSucceeded) {
      for (auto& [other, to_other] : launchers) to_other.send(std::string(kOneSucceeded));
    }
    if (line == kSucceeded || line == kDone) return std::nullopt;
    return news.starts_with(kFinal) ? Failure{news.substr(kFinal.size()), true} : Failure{news};
  }
  return std::nullopt;
}

void NodeMeeting::announce(const std::optional<Failure>& failure) {
  send_last_line(failure ? concat(failure->is_final ? kFinal : "", failure->report) : std::string(kDone));
}

void NodeMeeting::announce_success() {
  send_last_line(std::string(kSucceeded));
}

void NodeMeeting::send_last_line(const std::string& line) {
  for (auto& [node, channel] : std::exchange(launchers, {})) told_.emplace_back(std::move(channel)).send(line);
}

bool NodeMeeting::has_finished_node() {
  for (Channel& channel : told_) {
    while (receive_from(channel)) {
    }
  }
  return has_finished_node_;
}

NodeMeeting meet_nodes(const Options& options, std::optional<int> earlier_node_rank) {
  if (options.nodes == 1) return host(options, {});
  const std::optional<int> known = options.node_rank ? options.node_rank : earlier_node_rank;
  if (!known) {
    Endpoint endpoint = reach_endpoint(options, Seconds(options.join_timeout), /*may_host=*/true);
    return endpoint.listener ? host(options, std::move(endpoint.listener))
                             : visit(options, std::move(endpoint.channel));
  }
  if (*known == 0) return host(options, listen_for_nodes(options));
  const Seconds timeout(options.join_timeout);
  Channel channel(detail::connect_to(options.master_address, options.master_port, timeout));
  if (!seek_admission(options, channel, timeout))
    fail(channel.open() ? concat("node 0 did not answer within ", timeout.count(), " s") : kHostHasGone);
  return visit(options, std::move(channel));
}

}  // namespace lockstep::launch
