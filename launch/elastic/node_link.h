#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/distributed/watchdog/channel.h>
#include <lockstep/launch/other_nodes.h>
#include <lockstep/launch/placement.h>

namespace lockstep::launch {

/// A line between the coordinator and a member: its kind, its numbers, and after a colon a text.
struct NodeMessage {
  enum class Kind : uint8_t {
    Hello,    ///< From a member: RANKS NEXT_ATTEMPT, and the job's id as it knows it.
    Place,    ///< To a member: FIRST_RANK WORLD_SIZE STORE_PORT NODE_RANK ATTEMPT, and "STORE_ADDRESS JOB_ID".
    Spare,    ///< To a member, which is to wait: why.
    Failed,   ///< IS_FINAL IS_LOSS, and the report.
    Leaving,  ///< From a member.
    Ended,    ///< From a member, whose ranks have: STATUS FAULT.
    Over,     ///< To a member, which is to exit: STATUS, and perhaps why.
    Beat,
  };

  Kind kind;
  std::vector<int> numbers = {};
  std::string text = {};

  static NodeMessage of(const Failure& failure) {
    return {Kind::Failed, {failure.is_final ? 1 : 0, failure.is_loss ? 1 : 0}, failure.report};
  }
  [[nodiscard]] Failure failure() const { return {text, numbers.at(0) != 0, numbers.at(1) != 0}; }
};

/// A connection between two launchers, each of which shows the other that it is alive. Nothing blocks.
class NodeLink {
 public:
  NodeLink(detail::Channel channel, Seconds timeout) : channel_(std::move(channel)), timeout_(timeout) {}

  void send(const NodeMessage& message);

  /// The next message that is no heartbeat. Call it several times a second, since it also sends those.
  std::optional<NodeMessage> receive();

  /// Such as "has gone", once the other side has, or has been silent for the timeout.
  [[nodiscard]] std::optional<std::string> loss() const;

  [[nodiscard]] const detail::Descriptor& socket() const { return channel_.socket(); }

 private:
  using Clock = std::chrono::steady_clock;

  detail::Channel channel_;
  Seconds timeout_;
  Seconds silence_{0};
  Clock::time_point polled_ = Clock::now();
  Clock::time_point beaten_;
};

}  // namespace lockstep::launch
