#include <lockstep/launch/nodes/node_link.h>

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <string_view>

namespace lockstep::launch {
namespace {

constexpr Seconds kBeatPeriod{0.2};

struct MessageForm {
  std::string_view word;
  size_t numbers;
};

/// By kind.
constexpr auto kForms = std::to_array<MessageForm>({{"hello", 4},
                                                    {"leaving", 0},
                                                    {"ended", 3},
                                                    {"place", 5},
                                                    {"notice", 0},
                                                    {"over", 1},
                                                    {"dismiss", 1},
                                                    {"failed", 1},
                                                    {"beat", 0}});

std::optional<NodeMessage> parse_message(const std::string& line) {
  constexpr size_t kLongestText = 2000;
  const size_t colon = line.find(':');
  if (colon == std::string::npos || colon == 0) return std::nullopt;
  const std::vector<std::string> words = detail::split(line.substr(0, colon), ' ');
  const auto* const form = std::ranges::find(kForms, words.front(), &MessageForm::word);
  if (form == kForms.end() || words.size() != form->numbers + 1) return std::nullopt;
  NodeMessage message{static_cast<NodeMessage::Kind>(form - kForms.begin())};
  for (size_t place = 1; place < words.size(); ++place) {
    const auto number = detail::parse_integer(words[place]);
    if (!number || *number < 0 || *number > INT32_MAX / 2) return std::nullopt;
    message.numbers.push_back(static_cast<int>(*number));
  }
  message.text = printable(line.substr(colon + 1, kLongestText));
  return message;
}

}  // namespace

void NodeLink::send(const NodeMessage& message) {
  channel_.send(detail::concat(kForms.at(static_cast<size_t>(message.kind)).word, message.numbers.empty() ? "" : " ",
                               detail::join(message.numbers, " "), ':', printable(message.text)));
}

std::optional<NodeMessage> NodeLink::receive() {
  const Clock::time_point now = Clock::now();
  // Time for which this launcher was suspended itself does not count.
  silence_ += std::min<Seconds>(now - std::exchange(polled_, now), 2 * kBeatPeriod);
  if (now - beaten_ >= kBeatPeriod) {
    send({NodeMessage::Kind::Beat});
    beaten_ = now;
  }
  while (const std::optional<std::string> line = channel_.receive()) {
    std::optional<NodeMessage> message = parse_message(*line);
    if (!message) continue;
    silence_ = {};
    if (message->kind != NodeMessage::Kind::Beat) return message;
  }
  return std::nullopt;
}

std::optional<std::string> NodeLink::loss(bool has_ranks) const {
  if (!channel_.open()) return "has gone";
  if (silence_ <= Seconds(options_.node_timeout) || (has_ranks && !options_.rules.drops_silent_nodes)) return {};
  return detail::concat("has been silent for ", options_.node_timeout, " s");
}

void NodeLink::hang_up() const {
  shutdown(socket().get(), SHUT_RDWR);
}

}  // namespace lockstep::launch
