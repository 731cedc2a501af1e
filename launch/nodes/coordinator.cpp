#include <algorithm>
#include <set>

#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/launch/nodes/endpoint.h>
#include <lockstep/launch/nodes/job.h>
#include <lockstep/launch/nodes/probation.h>
#include <lockstep/launch/output.h>

namespace lockstep::launch {
namespace {

using detail::concat;

constexpr const char* kEndpointStops = "the endpoint's node was told to stop, and the job cannot go on without it";

class Coordinator {
 public:
  Coordinator(const Options& options, detail::Descriptor listener, Attempt attempt)
      : options_(options), attempt_(std::move(attempt)) {
    if (listener) roster_.door.emplace(options, std::move(listener));
  }

  int run() try {
    if (options_.rules.tells_of_nodes) say(concat("waiting for nodes at port ", options_.master_port));
    for (int restarts = 0; gather_nodes(); ++attempt_.number) {
      const Ending own = run_attempt();
      if (own.was_asked_to_stop) return end_job(own.status, kEndpointStops);
      if (own.is_final) return end_job(own.status);
      while (roster_.count(Stage::Running) > 0 && stop_signal_ == 0) wait_a_moment();

      const int status = own.exit_status(roster_.outcome.status);
      if (status == kExitSuccess) return end_job(status);
      const bool has_lost_node = probation_.turn_away_wrong_commands() || roster_.outcome.has_lost_node;
      if (has_final_node()) return end_job(status);

      // Neither a change of nodes nor the fault of one on probation uses up a restart.
      if (own.has_progressed || status == kExitStopped) probation_.note_progress();
      const bool has_changed = has_lost_node || (status == kExitStopped && own.has_asked_for_resize);
      if (has_changed && options_.rules.outlasts_changes) continue;
      if (is_failure(status) && probation_.blame_new_nodes(own.fault)) continue;

      if (status == kExitStopped || restarts == options_.max_restarts) return end_job(status);
      const std::string notice = concat("restarting the job (", ++restarts, " of ", options_.max_restarts, ')');
      say(notice);
      for (Node& node : roster_.nodes) node.link.send({Kind::Notice, {}, notice});
    }
    return give_up();
  } catch (const Error& error) {
    roster_.announce({"node 0 has failed"});
    dismiss_all(kExitFailure, error.what());
    throw;
  }

 private:
  using Kind = NodeMessage::Kind;
  using Clock = std::chrono::steady_clock;

  void wait_a_moment() {
    roster_.wait_a_moment();
    if (stop_signal_ == 0) stop_signal_ = signals_.take_stop();
  }

  [[nodiscard]] bool has_final_node() const {
    return roster_.outcome.has_finished_node || std::ranges::any_of(roster_.nodes, [](const Node& node) {
             return node.stage == Stage::Ended && node.ending.is_final;
           });
  }

  /// Returns false if there are too few after the timeout, or if this launcher is told to stop.
  bool gather_nodes() {
    const Clock::time_point start = Clock::now();
    for (bool has_said = false; stop_signal_ == 0; wait_a_moment()) {
      const auto ready = 1 + std::ssize(ready_numbers());
      const bool is_overdue = Clock::now() - start > Seconds(options_.join_timeout);
      const bool expects_more = !has_started_ && Clock::now() - roster_.latest_arrival < Seconds(options_.last_call);
      if (ready >= options_.nodes || (ready >= options_.least_nodes && (is_overdue || !expects_more))) return true;
      if (is_overdue) return false;
      if (!roster_.door) roster_.door.emplace(options_, listen_for_nodes(options_));
      if (has_started_ && !std::exchange(has_said, true)) {
        say(concat("the job needs ", options_.least_nodes, " nodes and has ", ready, ", so it waits up to ",
                   options_.join_timeout, " s"));
      }
    }
    return false;
  }

  /// Those of the members that are ready for an attempt. Throws if they do not add up to this job.
  [[nodiscard]] std::set<int> ready_numbers() const {
    std::set<int> numbers;
    for (const Node& node : roster_.nodes) {
      if (!node.is_ready()) continue;
      const int number = options_.node_rank ? node.number : 1 + static_cast<int>(numbers.size());
      if (node.nodes != options_.nodes)
        detail::fail("node ", number, " has --nnodes ", node.nodes, ", but node 0 has ", options_.nodes);
      if (!numbers.insert(number).second) detail::fail("two launchers have --node-rank ", number);
    }
    return numbers;
  }

  [[nodiscard]] std::string missing_nodes() const {
    const std::set<int> ready = ready_numbers();
    std::vector<int> missing;
    for (int number = 1; number < options_.nodes; ++number) {
      if (!ready.contains(number)) missing.push_back(number);
    }
    return "node " + detail::join(missing, ", node ");
  }

  Ending run_attempt() {
    if (!options_.rules.stays_open) roster_.door.reset();
    const std::vector<Node*> chosen = probation_.choose_nodes(/*is_first=*/!has_started_);
    Placement own{.world_size = options_.ranks};
    for (const Node* node : chosen) {
      own.world_size += node->ranks;
      // This launcher has taken the place of a lost one, and the member remembers the job.
      if (!has_started_ && node->next.number > attempt_.number) attempt_ = node->next;
    }
    own.attempt = attempt_;
    // An endpoint that is not this node's own may forward just one port, so the ranks meet where that led.
    if (options_.is_host == true)
      own.store_address = chosen.empty() ? detail::kLoopback : local_address(chosen.front()->link.socket());
    // It keeps other programs from taking the port before rank 0 listens on it.
    const detail::Descriptor reservation = detail::reserve_port(
        options_.nodes > 1 ? 0 : options_.master_port, detail::listening_address(own.master_address(options_)));
    own.store_port = detail::local_port(reservation);
    place(chosen, own);
    const Ending ending = supervise(options_, own, signals_, roster_);
    // Ranks that ended because another is frozen have reported nothing, and that one's launcher would wait for it.
    if (is_failure(ending.status)) roster_.announce({"the ranks of node 0 have ended"});
    return ending;
  }

  void place(const std::vector<Node*>& chosen, const Placement& own) {
    roster_.outcome = {};
    int placed = 1;
    int first_rank = options_.ranks;
    for (Node* node : chosen) {
      if (std::exchange(node->stage, Stage::Running) == Stage::Arrived && has_started_ && node->trust == Trust::Founder)
        node->trust = Trust::Newcomer;
      node->number = placed++;
      node->link.send({Kind::Place,
                       {first_rank, own.world_size, own.store_port, node->number, attempt_.number},
                       own.store_address + ' ' + attempt_.job_id});
      first_rank += node->ranks;
    }
    if (options_.rules.tells_of_nodes)
      say(concat(has_started_ ? "going on with " : "starting with ", placed, placed == 1 ? " node" : " nodes"));
    has_started_ = true;
  }

  /// When the nodes could not be gathered.
  int give_up() {
    if (stop_signal_ != 0) return dismiss_all(status_when_stopped_idle(options_, stop_signal_), kEndpointStops);
    if (!options_.rules.outlasts_changes)
      detail::fail(missing_nodes(), " did not join within ", options_.join_timeout, " s");
    const std::string reason =
        concat("the job has had fewer than ", options_.least_nodes, " nodes for ", options_.join_timeout, " s",
               has_started_ ? ", so it stops. --resume goes on from its last checkpoint" : "");
    say(reason);
    return dismiss_all(has_started_ ? kExitStopped : kExitFailure, reason);
  }

  /// After the last attempt, whose members each have a status of their own.
  int end_job(int status, const std::string& reason = "") {
    for (Node& node : roster_.nodes) {
      if (node.stage != Stage::Running && node.stage != Stage::Ended) continue;
      node.stage = Stage::Dismissed;
      node.link.send({Kind::Over, {status}, reason});
    }
    if (status != kExitSuccess) return dismiss_all(status, reason);
    dismiss_all(kExitFailure, "the job has finished while this node waited, so nothing was trained here");
    return status;
  }

  /// It lets the members hang up first, since a connection that is closed with unread lines loses those just sent.
  int dismiss_all(int status, const std::string& reason) {
    for (const auto start = Clock::now(); !roster_.nodes.empty() && Clock::now() - start < Seconds(2);
         wait_a_moment()) {
      for (Node& node : roster_.nodes) {
        if (node.stage != Stage::Dismissed) node.dismiss(is_failure(status) ? kExitFailure : status, reason);
      }
    }
    return status;
  }

  const Options& options_;
  Attempt attempt_;
  SignalQueue signals_;
  Roster roster_{options_};
  Probation probation_{options_, roster_};
  bool has_started_ = false;
  int stop_signal_ = 0;  ///< One that came while this node had no ranks.
};

}  // namespace

int coordinate(const Options& options, detail::Descriptor listener, Attempt attempt) {
  return Coordinator(options, std::move(listener), std::move(attempt)).run();
}

}  // namespace lockstep::launch
