#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/distributed/watchdog/channel.h>
#include <lockstep/launch/options.h>

namespace lockstep::launch {

/// A line between the coordinator and a member: its kind, its numbers, and after a colon a text.
struct NodeMessage {
  enum class Kind : uint8_t {
    // From a member.
    Hello,    ///< RANKS NODES NODE_RANK NEXT_ATTEMPT, and the job's id as it knows it. A NODE_RANK of 0 asks for any.
    Leaving,  ///< It has been asked to stop.
    Ended,    ///< Its ranks have: STATUS FAULT IS_FINAL.
    // To a member.
    Place,    ///< FIRST_RANK WORLD_SIZE STORE_PORT NODE_RANK ATTEMPT, and "STORE_ADDRESS JOB_ID".
    Notice,   ///< A text to print.
    Over,     ///< Its latest attempt is the job's last: the STATUS of the rest of the job, and perhaps why.
    Dismiss,  ///< The STATUS that it is to exit with, and perhaps why.
    // Both ways.
    Failed,  ///< IS_LOSS, and the report.
    Beat,
  };

  Kind kind;
  std::vector<int> numbers = {};
  std::string text = {};
};

/// A connection between two launchers, each of which shows the other that it is alive. Nothing blocks.
class NodeLink {
 public:
  NodeLink(const Options& options, detail::Channel channel) : options_(options), channel_(std::move(channel)) {}

  void send(const NodeMessage& message);

  /// The next message that is no heartbeat. Call it several times a second, since it also sends those.
  std::optional<NodeMessage> receive();

  /// Such as "has gone", once the other side has, or has been silent for longer than the job's rules allow.
  [[nodiscard]] std::optional<std::string> loss(bool has_ranks) const;

  /// Unlike a close, it reaches the other side although a forked process holds the socket too.
  void hang_up() const;

  [[nodiscard]] const detail::Descriptor& socket() const { return channel_.socket(); }

 private:
  using Clock = std::chrono::steady_clock;

  const Options& options_;
  detail::Channel channel_;
  Seconds silence_{0};
  Clock::time_point polled_ = Clock::now();
  Clock::time_point beaten_;
};

}  // namespace lockstep::launch
