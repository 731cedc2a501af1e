#include <algorithm>
#include <deque>
#include <list>

#include <lockstep/core/error.h>
#include <lockstep/core/exit_status.h>
#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/launch/elastic/elastic.h>
#include <lockstep/launch/elastic/node_link.h>
#include <lockstep/launch/endpoint.h>
#include <lockstep/launch/output.h>
#include <lockstep/launch/signal_queue.h>

namespace lockstep::launch {
namespace {

/// An attempt that fails this soon after nodes have joined is taken to have failed because of them.
constexpr Seconds kProbation{30};

constexpr const char* kEndpointStops = "the endpoint's node was told to stop, and the job cannot go on without it";

bool is_failure(int status) {
  return status != kExitSuccess && status != kExitStopped;
}

class Coordinator final : public OtherNodes {
 public:
  Coordinator(const Options& options, detail::Descriptor listener, Attempt attempt)
      : options_(options), listener_(std::move(listener)), attempt_(std::move(attempt)) {}

  int run() try {
    say(detail::concat("waiting for nodes at port ", options_.master_port));
    for (int restarts = 0; gather_nodes(); ++attempt_.number) {
      const Placement placement = place_nodes();
      const Ending ending = supervise(options_, placement, *this, attempt_);
      // Ranks that ended because another is frozen have reported nothing, and that one's launcher would wait for it.
      if (is_failure(ending.status)) announce(Failure{"the ranks of node 0 have ended"});
      while (count(Stage::Running) > 0 && !is_told_to_stop_) wait_a_moment();
      if (ending.was_asked_to_stop) return end_job(ending.status, kEndpointStops);
      const int status = ending.status != kExitSuccess ? ending.status : outcome_.status_elsewhere;
      if (status == kExitSuccess) return end_job(status);
      const bool is_final = ending.is_final || outcome_.is_final;
      if (is_failure(status) && (is_final || !outcome_.has_lost_node) && dismiss_newcomers()) continue;
      if (is_final) return end_job(status);
      if (outcome_.has_lost_node || (status == kExitStopped && outcome_.has_asked_for_resize)) continue;
      if (status == kExitStopped || restarts == options_.max_restarts) return end_job(status);
      say(detail::concat("restarting the job (", ++restarts, " of ", options_.max_restarts, ')'));
    }
    if (is_told_to_stop_) return end_job(kExitStopped, kEndpointStops);
    return end_job(
        has_started_ ? kExitStopped : kExitFailure,
        detail::concat("the job has had fewer than ", options_.least_nodes, " nodes for ", options_.join_timeout, " s",
                       has_started_ ? ", so it stops. --resume goes on from its last checkpoint" : ""));
  } catch (const Error&) {
    end_job(kExitFailure);
    throw;
  }

  std::optional<Failure> failure_elsewhere() override {
    attend();
    outcome_.has_asked_for_resize = outcome_.has_asked_for_resize || wants_resize();
    if (outcome_.news.empty()) return std::nullopt;
    Failure failure = std::move(outcome_.news.front());
    outcome_.news.pop_front();
    return failure;
  }

  /// The first failure is told, and each loss, which ends the ranks sooner.
  void announce(const std::optional<Failure>& failure) override {
    if (!failure || (std::exchange(outcome_.has_told, true) && !failure->is_loss)) return;
    for (Node& node : nodes_) {
      if (node.stage == Stage::Running && !node.has_failed) node.link.send(NodeMessage::of(*failure));
    }
  }

  [[nodiscard]] bool wants_resize() const override { return count(Stage::Arrived) > 0 && placed_ < options_.nodes; }

 private:
  using Kind = NodeMessage::Kind;
  using Clock = std::chrono::steady_clock;

  enum class Stage : uint8_t { Stranger, Arrived, Running, Ended, Dismissed };

  struct Node {
    NodeLink link;
    Stage stage = Stage::Stranger;
    int ranks = 0;
    int number = 0;
    bool has_failed = false;
    bool is_leaving = false;
    bool is_new = false;  ///< Whether it has joined a job that ran without it, in this attempt.
  };

  /// Of the present attempt.
  struct Outcome {
    std::deque<Failure> news;
    int status_elsewhere = kExitSuccess;
    bool is_final = false;
    bool has_lost_node = false;  ///< Planned or not.
    bool has_asked_for_resize = false;
    bool has_told = false;
    bool has_newcomers = false;
    Clock::time_point start;
  };

  [[nodiscard]] int count(Stage stage) const {
    return static_cast<int>(std::ranges::count(nodes_, stage, &Node::stage));
  }

  /// Takes in new connections, messages and losses.
  void attend() {
    while (detail::Descriptor connection = detail::accept_from(listener_, Seconds(0)))
      nodes_.push_back({NodeLink(std::move(connection), Seconds(options_.node_timeout))});
    for (Node& node : nodes_) {
      while (const std::optional<NodeMessage> message = node.link.receive()) hear(node, *message);
    }
    for (auto node = nodes_.begin(); node != nodes_.end();) {
      const std::optional<std::string> loss = node->link.loss();
      if (loss && node->stage == Stage::Running)
        outcome_.news.push_back({.report = detail::concat("node ", node->number, ' ', *loss), .is_loss = true});
      if (loss && (node->stage == Stage::Running || node->stage == Stage::Ended)) outcome_.has_lost_node = true;
      node = loss ? nodes_.erase(node) : std::next(node);
    }
  }

  /// For while this node has no ranks.
  void wait_a_moment() {
    std::vector<int> descriptors{listener_.get()};
    for (const Node& node : nodes_) descriptors.push_back(node.link.descriptor());
    write_queued();
    detail::wait_readable(descriptors, Seconds(0.1));
    is_told_to_stop_ = is_told_to_stop_ || signals_.take_stop() != 0;
    while (const std::optional<Failure> failure = failure_elsewhere()) {
      say(failure->report);
      announce(failure);
    }
  }

  void hear(Node& node, const NodeMessage& message) {
    if (node.stage == Stage::Stranger && message.kind == Kind::Hello) return admit(node, message);
    if (node.stage != Stage::Running) return;
    if (message.kind == Kind::Failed) {
      node.has_failed = true;
      outcome_.is_final = outcome_.is_final || message.failure().is_final;
      outcome_.news.push_back(message.failure());
    } else if (message.kind == Kind::Leaving && !std::exchange(node.is_leaving, true)) {
      say(detail::concat("node ", node.number, " is leaving"));
      outcome_.has_lost_node = true;
    } else if (message.kind == Kind::Ended) {
      node.stage = node.is_leaving ? Stage::Dismissed : Stage::Ended;
      if (outcome_.status_elsewhere == kExitSuccess) outcome_.status_elsewhere = message.numbers[0];
      if (is_failure(message.numbers[0]) && !outcome_.has_told && outcome_.news.empty())
        outcome_.news.push_back({detail::concat("the ranks of node ", node.number, " have ended")});
    }
  }

  void admit(Node& node, const NodeMessage& hello) {
    const std::vector<int>& told = hello.numbers;
    if (told[0] != options_.least_nodes || told[1] != options_.nodes || told[2] < 1 ||
        told[3] != job_number(options_)) {
      node.link.send({Kind::Over, {kExitUsage}, "the job at that address and port has another --nnodes or --rdzv-id"});
      node.stage = Stage::Dismissed;
      return;
    }
    node.stage = Stage::Arrived;
    node.ranks = told[2];
    latest_arrival_ = Clock::now();
    // This launcher has been started again, and the member remembers the job.
    if (!has_started_ && told[4] > attempt_.number) attempt_ = {hello.text, told[4]};
  }

  /// Such a node may lack the program or the data, or have another kind of processor. Returns whether there were any.
  bool dismiss_newcomers() {
    if (!outcome_.has_newcomers || Clock::now() - outcome_.start > kProbation) return false;
    say("the job failed as soon as it had new nodes, so it turns those away");
    for (Node& node : nodes_) {
      if (!node.is_new || std::exchange(node.stage, Stage::Dismissed) == Stage::Dismissed) continue;
      node.link.send(
          {Kind::Over, {kExitFailure}, "the job failed as soon as this node had joined, and goes on without it"});
    }
    return true;
  }

  /// Returns false if there are too few after the timeout, or if this launcher is told to stop.
  bool gather_nodes() {
    const Clock::time_point start = Clock::now();
    for (bool has_said = false; !is_told_to_stop_; wait_a_moment()) {
      const int ready = 1 + count(Stage::Ended) + count(Stage::Arrived);
      const bool is_overdue = Clock::now() - start > Seconds(options_.join_timeout);
      const bool expects_more = !has_started_ && Clock::now() - latest_arrival_ < Seconds(options_.last_call);
      if (ready >= options_.nodes || (ready >= options_.least_nodes && (is_overdue || !expects_more))) return true;
      if (is_overdue) return false;
      if (has_started_ && !std::exchange(has_said, true)) {
        say(detail::concat("the job needs ", options_.least_nodes, " nodes and has ", ready, ", so it waits up to ",
                           options_.join_timeout, " s"));
      }
    }
    return false;
  }

  /// The oldest nodes go first, and any past the most wait as spares.
  Placement place_nodes() {
    Placement own{.world_size = options_.ranks};
    own.reservation = detail::reserve_port(0, detail::is_loopback(options_.master_address), options_.master_address);
    own.store_port = detail::local_port(own.reservation);
    placed_ = 1;
    outcome_ = {.start = Clock::now()};
    for (Node& node : nodes_) {
      if ((node.stage != Stage::Ended && node.stage != Stage::Arrived) || placed_ == options_.nodes) continue;
      node.is_new = std::exchange(node.stage, Stage::Running) == Stage::Arrived && has_started_;
      outcome_.has_newcomers = outcome_.has_newcomers || node.is_new;
      node.number = placed_++;
      node.has_failed = false;
      own.world_size += node.ranks;
    }
    int first_rank = options_.ranks;
    for (Node& node : nodes_) {
      if (node.stage != Stage::Running) continue;
      node.link.send(
          {Kind::Place, {first_rank, own.world_size, own.store_port, node.number, attempt_.number}, attempt_.job_id});
      first_rank += node.ranks;
    }
    say(detail::concat(std::exchange(has_started_, true) ? "going on with " : "starting with ", placed_,
                       placed_ == 1 ? " node" : " nodes"));
    return own;
  }

  /// It lets the members hang up first, since a connection that is closed with unread lines loses those just sent.
  int end_job(int status, const std::string& reason = "") {
    if (!reason.empty()) say(reason);
    for (const Clock::time_point start = Clock::now(); !nodes_.empty() && Clock::now() - start < Seconds(2);) {
      for (Node& node : nodes_) {
        if (std::exchange(node.stage, Stage::Dismissed) != Stage::Dismissed)
          node.link.send({Kind::Over, {status}, reason});
      }
      wait_a_moment();
    }
    return status;
  }

  const Options& options_;
  SignalQueue signals_;
  detail::Descriptor listener_;
  Attempt attempt_;
  std::list<Node> nodes_;
  int placed_ = 1;  ///< With this one.
  Outcome outcome_;
  bool has_started_ = false;
  bool is_told_to_stop_ = false;  ///< While it had no ranks.
  Clock::time_point latest_arrival_ = Clock::now();
};

}  // namespace

int coordinate(const Options& options, detail::Descriptor listener, Attempt attempt) {
  return Coordinator(options, std::move(listener), std::move(attempt)).run();
}

}  // namespace lockstep::launch
