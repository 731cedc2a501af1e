#include <lockstep/core/exit_status.h>
#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/launch/admission.h>
#include <lockstep/launch/elastic/elastic.h>
#include <lockstep/launch/elastic/node_link.h>
#include <lockstep/launch/endpoint.h>
#include <lockstep/launch/output.h>
#include <lockstep/launch/signal_queue.h>

namespace lockstep::launch {
namespace {

/// A launcher's part in the job for as long as one connection to the coordinator lasts.
class Member final : public OtherNodes {
 public:
  Member(const Options& options, detail::Channel channel)
      : options_(options), link_(std::move(channel), Seconds(options.node_timeout)) {}

  /// Returns the launcher's status, or nothing if the coordinator is lost. `next` follows the attempts.
  std::optional<int> take_part(Attempt& next) {
    link_.send({Kind::Hello, {options_.ranks, next.number}, next.job_id});
    while (const std::optional<NodeMessage> order = await_order()) {
      if (order->kind == Kind::Over) {
        if (!order->text.empty()) say(order->text);
        return order->numbers[0];
      }
      const std::vector<int>& place = order->numbers;
      const size_t space = order->text.find(' ');
      next = {order->text.substr(space + 1), place[4]};
      has_told_ = false;
      const Ending ending =
          supervise(options_, {place[0], place[1], place[2], place[3], order->text.substr(0, space)}, *this, next);
      ++next.number;
      link_.send({Kind::Ended, {ending.status, static_cast<int>(ending.fault)}});
      if (ending.was_asked_to_stop) return ending.status;
    }
    return std::nullopt;
  }

  std::optional<Failure> failure_elsewhere() override {
    while (const std::optional<NodeMessage> message = link_.receive()) {
      if (message->kind == Kind::Over) last_order_ = message;
      if (message->kind != Kind::Failed) continue;
      has_told_ = true;
      return message->failure();
    }
    const std::optional<std::string> loss = link_.loss();
    if (!loss || std::exchange(is_alone_, true)) return std::nullopt;
    return Failure{.report = "the launcher at the endpoint " + *loss, .is_loss = true};
  }

  void announce(const std::optional<Failure>& failure) override {
    if (failure && !std::exchange(has_told_, true)) link_.send(NodeMessage::of(*failure));
  }

  void announce_leaving() override { link_.send({Kind::Leaving}); }

 private:
  using Kind = NodeMessage::Kind;

  std::optional<NodeMessage> await_order() {
    while (!is_alone_ && !last_order_) {
      if (signals_.take_stop() != 0) return NodeMessage{Kind::Over, {kExitStopped}};
      std::optional<NodeMessage> message = link_.receive();
      if (message && (message->kind == Kind::Place || message->kind == Kind::Over)) return message;
      if (message && message->kind == Kind::Spare) say(message->text);
      if (message) continue;
      is_alone_ = link_.loss().has_value();
      write_queued();
      detail::wait_readable({link_.socket().get()}, Seconds(0.1));
    }
    return last_order_;
  }

  const Options& options_;
  SignalQueue signals_;
  NodeLink link_;
  bool has_told_ = false;  ///< Whether the coordinator knows that this attempt has failed.
  bool is_alone_ = false;
  std::optional<NodeMessage> last_order_;  ///< If it came while the ranks ran.
};

}  // namespace

int run_elastic_job(const Options& options, Attempt attempt) try {
  while (true) {
    Endpoint endpoint = reach_endpoint(options, Seconds(options.join_timeout), /*may_host=*/attempt.number == 0);
    if (endpoint.listener) return coordinate(options, std::move(endpoint.listener), attempt);
    say("joining " + endpoint.job);
    Member member(options, std::move(endpoint.channel));
    if (const std::optional<int> status = member.take_part(attempt)) return *status;
    say(detail::concat("waiting up to ", options.join_timeout, " s to join the job again"));
    write_queued();
  }
} catch (const Refused& refusal) {
  say(refusal.what());
  return kExitUsage;
}

}  // namespace lockstep::launch
