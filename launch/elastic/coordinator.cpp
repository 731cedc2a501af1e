#include <algorithm>
#include <deque>
#include <list>

#include <lockstep/core/error.h>
#include <lockstep/core/exit_status.h>
#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/launch/admission.h>
#include <lockstep/launch/elastic/elastic.h>
#include <lockstep/launch/elastic/node_link.h>
#include <lockstep/launch/elastic/probation.h>
#include <lockstep/launch/endpoint.h>
#include <lockstep/launch/output.h>
#include <lockstep/launch/signal_queue.h>

namespace lockstep::launch {
namespace {

constexpr const char* kEndpointStops = "the endpoint's node was told to stop, and the job cannot go on without it";

bool is_failure(int status) {
  return status != kExitSuccess && status != kExitStopped;
}

class Coordinator final : public OtherNodes {
 public:
  Coordinator(const Options& options, detail::Descriptor listener, Attempt attempt)
      : options_(options), door_(options, std::move(listener)), attempt_(std::move(attempt)) {}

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
      if (ending.is_final || outcome_.is_final) return end_job(status);
      if (ending.has_progressed || status == kExitStopped) note_progress();
      if (outcome_.has_lost_node || (status == kExitStopped && outcome_.has_asked_for_resize)) continue;
      if (is_failure(status) && blame_new_nodes(ending.fault)) continue;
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

  enum class Stage : uint8_t { Admitted, Arrived, Running, Ended, Dismissed };

  struct Node {
    NodeLink link;
    Stage stage = Stage::Admitted;
    int ranks = 0;
    int number = 0;
    bool has_failed = false;
    bool is_leaving = false;
    Trust trust = Trust::Founder;
    Fault fault = Fault::None;
  };

  /// Of the present attempt.
  struct Outcome {
    std::deque<Failure> news;
    int status_elsewhere = kExitSuccess;
    bool is_final = false;
    bool has_lost_node = false;  ///< Planned or not.
    bool has_asked_for_resize = false;
    bool has_told = false;
    bool has_progressed = false;
  };

  [[nodiscard]] int count(Stage stage) const {
    return static_cast<int>(std::ranges::count(nodes_, stage, &Node::stage));
  }

  /// Takes in new connections, messages and losses.
  void attend() {
    for (detail::Channel& channel : door_.admit())
      nodes_.push_back({NodeLink(std::move(channel), Seconds(options_.node_timeout))});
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
    std::vector<int> descriptors = door_.descriptors();
    for (const Node& node : nodes_) descriptors.push_back(node.link.socket().get());
    write_queued();
    detail::wait_readable(descriptors, Seconds(0.1));
    is_told_to_stop_ = is_told_to_stop_ || signals_.take_stop() != 0;
    while (const std::optional<Failure> failure = failure_elsewhere()) {
      say(failure->report);
      announce(failure);
    }
  }

  void hear(Node& node, const NodeMessage& message) {
    if (node.stage == Stage::Admitted && message.kind == Kind::Hello) return enrol(node, message);
    if (node.stage != Stage::Running) return;
    if (message.kind == Kind::Failed) {
      note_failure(node, message.failure());
    } else if (message.kind == Kind::Leaving && !std::exchange(node.is_leaving, true)) {
      say(detail::concat("node ", node.number, " is leaving"));
      outcome_.has_lost_node = true;
    } else if (message.kind == Kind::Ended) {
      node.stage = node.is_leaving ? Stage::Dismissed : Stage::Ended;
      node.fault = static_cast<Fault>(std::min(message.numbers[1], static_cast<int>(Fault::Crashed)));
      if (outcome_.status_elsewhere == kExitSuccess) outcome_.status_elsewhere = message.numbers[0];
      if (is_failure(message.numbers[0]) && !outcome_.has_told && outcome_.news.empty())
        outcome_.news.push_back({detail::concat("the ranks of node ", node.number, " have ended")});
    }
  }

  void enrol(Node& node, const NodeMessage& hello) {
    if (hello.numbers[0] < 1) return dismiss(node, kExitUsage, "a node needs a rank");
    node.stage = Stage::Arrived;
    node.ranks = hello.numbers[0];
    latest_arrival_ = Clock::now();
    // This launcher has been started again, and the member remembers the job.
    if (!has_started_ && hello.numbers[1] > attempt_.number) attempt_ = {hello.text, hello.numbers[1]};
    if (placed_ == options_.nodes) keep_as_spare(node);
  }

  void keep_as_spare(Node& node) const {
    node.stage = Stage::Arrived;
    node.link.send({Kind::Spare,
                    {},
                    node.trust == Trust::Doubted
                        ? "the job goes on without this node for now, and will try it again"
                        : detail::concat("the job has its ", options_.nodes, " nodes, so this one waits as a spare")});
  }

  static void dismiss(Node& node, int status, const std::string& reason) {
    node.stage = Stage::Dismissed;
    node.link.send({Kind::Over, {status}, reason});
  }

  /// A job that has never worked would only wait in vain for other nodes.
  [[nodiscard]] bool can_spare_a_node() const {
    return has_ever_progressed_ ||
           count(Stage::Arrived) + count(Stage::Running) + count(Stage::Ended) >= options_.least_nodes;
  }

  void note_failure(Node& node, Failure failure) {
    node.has_failed = true;
    if (failure.is_final && node.trust != Trust::Proven && can_spare_a_node()) {
      dismiss(node, kExitUsage, "this node's command has a mistake, so the job goes on without it");
      failure.is_final = false;
      outcome_.has_lost_node = true;
    }
    outcome_.is_final = outcome_.is_final || failure.is_final;
    outcome_.news.push_back(std::move(failure));
  }

  void note_progress() {
    has_ever_progressed_ = outcome_.has_progressed = true;
    for (Node& node : nodes_) {
      if (node.stage == Stage::Ended) node.trust = Trust::Proven;
    }
  }

  /// Returns whether the failure may be that of nodes on probation, so that the job goes on without a restart.
  bool blame_new_nodes(Fault own_fault) {
    if (!can_spare_a_node()) return false;
    std::vector<Party> parties{{Trust::Proven, own_fault}};
    for (const Node& node : nodes_) {
      if (node.stage == Stage::Ended) parties.push_back({node.trust, node.fault});
    }
    const std::vector<Trust> left = judge_failure(parties);
    auto trust = left.begin();
    bool has_blamed = false;
    for (Node& node : nodes_) {
      if (node.stage != Stage::Ended) continue;
      ++trust;
      if (std::exchange(node.trust, *trust) == *trust) continue;
      has_blamed = true;
      const bool is_out = node.trust == Trust::Forfeited;
      say(detail::concat("the job has not trained with node ", node.number,
                         is_out ? ", so it turns that away" : " yet, so it will try that again by itself"));
      if (is_out) dismiss(node, kExitFailure, "the job could not train with this node, and goes on without it");
    }
    return has_blamed;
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

  /// The oldest nodes go first, and any past the most wait as spares. So do doubted ones that the job does not need,
  /// but for one each time that it has made progress.
  std::vector<Node*> choose_nodes() {
    nodes_.sort([](const Node& left, const Node& right) {
      return left.trust != Trust::Doubted && right.trust == Trust::Doubted;
    });
    std::vector<Node*> chosen;
    bool may_try = outcome_.has_progressed;
    for (Node& node : nodes_) {
      if (node.stage != Stage::Ended && node.stage != Stage::Arrived) continue;
      const auto ready = 1 + std::ssize(chosen);
      if (ready < options_.nodes &&
          (node.trust != Trust::Doubted || std::exchange(may_try, false) || ready < options_.least_nodes)) {
        chosen.push_back(&node);
      } else if (node.stage == Stage::Ended || !has_started_) {
        keep_as_spare(node);
      }
    }
    return chosen;
  }

  Placement place_nodes() {
    const std::vector<Node*> chosen = choose_nodes();
    Placement own = place_of_first_node(options_, chosen.empty() ? nullptr : &chosen.front()->link.socket());
    for (const Node* node : chosen) own.world_size += node->ranks;
    placed_ = 1;
    outcome_ = {};
    int first_rank = options_.ranks;
    for (Node* node : chosen) {
      if (std::exchange(node->stage, Stage::Running) == Stage::Arrived && has_started_ && node->trust == Trust::Founder)
        node->trust = Trust::Newcomer;
      node->number = placed_++;
      node->has_failed = false;
      node->link.send({Kind::Place,
                       {first_rank, own.world_size, own.store_port, node->number, attempt_.number},
                       own.store_address + ' ' + attempt_.job_id});
      first_rank += node->ranks;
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
        if (status == kExitSuccess && (node.stage == Stage::Admitted || node.stage == Stage::Arrived))
          dismiss(node, kExitFailure, "the job has finished while this node waited, so nothing was trained here");
        if (node.stage != Stage::Dismissed) dismiss(node, status, reason);
      }
      wait_a_moment();
    }
    return status;
  }

  const Options& options_;
  SignalQueue signals_;
  Doorkeeper door_;
  Attempt attempt_;
  std::list<Node> nodes_;
  int placed_ = 1;  ///< With this one.
  Outcome outcome_;
  bool has_started_ = false;
  bool has_ever_progressed_ = false;
  bool is_told_to_stop_ = false;  ///< While it had no ranks.
  Clock::time_point latest_arrival_ = Clock::now();
};

}  // namespace

int coordinate(const Options& options, detail::Descriptor listener, Attempt attempt) {
  return Coordinator(options, std::move(listener), std::move(attempt)).run();
}

}  // namespace lockstep::launch
