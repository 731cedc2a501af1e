#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/launch/nodes/admission.h>
#include <lockstep/launch/nodes/endpoint.h>
#include <lockstep/launch/nodes/job.h>
#include <lockstep/launch/nodes/node_link.h>
#include <lockstep/launch/output.h>

namespace lockstep::launch {
namespace {

/// A launcher's part in the job for as long as one connection to the coordinator lasts.
class Member final : public OtherNodes {
 public:
  Member(const Options& options, detail::Channel channel) : options_(options), link_(options, std::move(channel)) {}

  /// Returns the launcher's status, or nothing if it should look for a coordinator again. `next` follows the attempts.
  std::optional<int> take_part(Attempt& next) {
    link_.send(
        {Kind::Hello, {options_.ranks, options_.nodes, options_.node_rank.value_or(0), next.number}, next.job_id});
    Ending ending;
    while (const std::optional<NodeMessage> order = await_order()) {
      const std::vector<int>& numbers = order->numbers;
      if (order->kind == Kind::Dismiss) return numbers[0];
      if (order->kind == Kind::Over) return ending.exit_status(numbers[0]);
      const size_t space = order->text.find(' ');
      next = {order->text.substr(space + 1), numbers[4]};
      const Placement placement{numbers[0], numbers[1], numbers[2], numbers[3], order->text.substr(0, space), next};
      ending = supervise(options_, placement, signals_, *this);
      ++next.number;
      link_.send({Kind::Ended, {ending.status, static_cast<int>(ending.fault), ending.is_final ? 1 : 0}});
      if (ending.was_asked_to_stop) return ending.status;
    }
    const bool may_restart = options_.rules.outlasts_changes || next.number <= options_.max_restarts;
    return ending.is_final || (is_failure(ending.status) && !may_restart) ? std::optional(ending.status) : std::nullopt;
  }

  std::optional<Failure> failure_elsewhere() override {
    if (const std::optional<NodeMessage> news = hear(Kind::Failed)) return Failure{news->text, news->numbers[0] != 0};
    const std::optional<std::string> loss = link_.loss(/*has_ranks=*/true);
    if (!loss || last_order_ || std::exchange(is_alone_, true)) return std::nullopt;
    return Failure{.report = "the launcher of node 0 " + *loss, .is_loss = true};
  }

  void announce(const Failure& failure) override { link_.send({Kind::Failed, {0}, failure.report}); }
  void announce_leaving() override { link_.send({Kind::Leaving}); }

 private:
  using Kind = NodeMessage::Kind;

  /// The next message of the `wanted` kind. It takes note of those that may come at any time.
  std::optional<NodeMessage> hear(Kind wanted) {
    while (std::optional<NodeMessage> message = link_.receive()) {
      if (message->kind == wanted) return message;
      const bool is_last = message->kind == Kind::Over || message->kind == Kind::Dismiss;
      if ((is_last || message->kind == Kind::Notice) && !message->text.empty()) say(message->text);
      if (!is_last) continue;
      last_order_ = std::move(message);
      link_.hang_up();  // The coordinator waits for that, and the ranks here may work on.
    }
    return std::nullopt;
  }

  /// Nothing if the coordinator is lost.
  std::optional<NodeMessage> await_order() {
    while (!is_alone_ && !last_order_) {
      write_queued();
      if (const int signal = signals_.take_stop())
        return NodeMessage{Kind::Dismiss, {status_when_stopped_idle(options_, signal)}};
      if (std::optional<NodeMessage> place = hear(Kind::Place)) return place;
      is_alone_ = link_.loss(/*has_ranks=*/false).has_value();
      if (!is_alone_) detail::wait_readable({link_.socket().get()}, Seconds(0.1));
    }
    return last_order_;
  }

  const Options& options_;
  SignalQueue signals_;
  NodeLink link_;
  bool is_alone_ = false;
  std::optional<NodeMessage> last_order_;
};

}  // namespace

int run_job(const Options& options, Attempt attempt) try {
  if (options.node_rank == 0) return coordinate(options, {}, attempt);
  while (true) {
    Endpoint endpoint = reach_endpoint(options, /*may_host=*/!options.node_rank && attempt.number == 0);
    if (endpoint.listener) return coordinate(options, std::move(endpoint.listener), attempt);
    if (options.rules.tells_of_nodes) say("joining " + endpoint.job);
    if (const auto status = Member(options, std::move(endpoint.channel)).take_part(attempt)) return *status;
    say(detail::concat("waiting up to ", options.join_timeout, " s to join the job again"));
  }
} catch (const Refused& refusal) {
  say(refusal.what());
  return kExitUsage;
}

}  // namespace lockstep::launch
