#include <lockstep/distributed/watchdog/watchdog.h>

#include <algorithm>

#include <nlohmann/json.hpp>

#include <lockstep/core/error.h>
#include <lockstep/distributed/startup/sockets.h>
#include <lockstep/formats/json.h>

namespace lockstep::detail {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Alarm, kind, rank, text, members)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankStatus, state, collective)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Verdict, cause, context, thrower, culprits, lost)

namespace {

using nlohmann::json;
using Clock = std::chrono::steady_clock;
using State = RankStatus::State;

constexpr Seconds kHeartbeatPeriod{0.25};
constexpr Seconds kSettleTime{0.1};  // Lets the other ranks reach the collective in which they will wait.
constexpr Seconds kStatusPatience{2};
constexpr Seconds kVerdictPatience{5};

enum class Message : uint8_t { Heartbeat, Alarm, Probe, Status, Verdict, Goodbye };

struct Peer {
  int rank;
  Channel channel;
  Seconds silence{0};
  uint64_t collectives = 0;  ///< As of its last heartbeat. Rank 0 tells of those of all ranks.
  bool said_goodbye = false;
  bool died_first = false;
  std::optional<RankStatus> status;

  void send(Message kind, const json& body = {}) { channel.send(json_text(json::array({kind, body}))); }
};

}  // namespace

class Watchdog::Loop {
 public:
  Loop(std::shared_ptr<Health> health, Setup setup)
      : health_(std::move(health)),
        rank_(setup.rank),
        node_of_rank_(std::move(setup.node_of_rank)),
        timeout_(setup.timeout) {
    for (int rank = 0; std::cmp_less(rank, setup.channels.size()); ++rank) {
      if (rank != rank_) peers_.push_back({.rank = rank, .channel = std::move(setup.channels[rank])});
    }
    health_->set_watched(true);
  }

  void run() {
    try {
      if (rank_ == 0) {
        run_hub();
      } else {
        run_spoke();
      }
    } catch (...) {
      const std::string message = "the watchdog failed: " + message_of();
      health_->conclude({.verdict = {.cause = message}, .message = message, .announces = true});
    }
    health_->set_watched(false);
  }

  void request_finish() {
    finishing_ = true;
    health_->wake();
  }

  void request_stop() {
    stopping_ = true;
    health_->wake();
  }

 private:
  void run_hub() {
    while (!alarm_) {
      if (stopping_) return;
      if (finishing_ && std::ranges::all_of(peers_, &Peer::said_goodbye)) {
        for (Peer& peer : peers_) peer.send(Message::Goodbye);
        return;
      }
      tick();
      if (!alarm_) alarm_ = own_alarm();
      for (const Peer& peer : peers_) {
        if (!alarm_ && is_lost(peer)) alarm_ = Alarm{.kind = Alarm::Kind::Lost, .rank = peer.rank};
      }
    }
    const Alarm alarm = *alarm_;
    const Verdict verdict = diagnose(alarm, probe(), timeout_);
    if (health_->failed()) return;  // The others gave this rank up while it was frozen, and have told it so.
    for (Peer& peer : peers_) peer.send(Message::Verdict, verdict);
    conclude(verdict);
  }

  std::vector<RankStatus> probe() {
    for (const Seconds until = now_ + kSettleTime; now_ < until;) tick(kSettleTime);
    for (Peer& peer : peers_) peer.send(Message::Probe);
    const auto answered = [](const Peer& peer) { return peer.status || !peer.channel.open(); };
    for (const Seconds until = now_ + kStatusPatience; now_ < until && !std::ranges::all_of(peers_, answered);) tick();

    std::vector<RankStatus> statuses{own_status()};
    for (const Peer& peer : peers_) statuses.push_back(peer.status.value_or(status_of_lost(peer)));
    return statuses;
  }

  void run_spoke() {
    Peer& hub = peers_.front();
    Seconds verdict_due = Seconds::max();
    bool said_goodbye = false;
    while (!stopping_) {
      tick();
      if (health_->failed() || hub.said_goodbye) return;
      if (finishing_ && !std::exchange(said_goodbye, true)) hub.send(Message::Goodbye);
      if (!alarm_) {
        alarm_ = own_alarm();
        if (alarm_) {
          hub.send(Message::Alarm, *alarm_);
          verdict_due = now_ + kVerdictPatience;
        }
      }
      if (is_lost(hub) || now_ > verdict_due) {
        for (const Seconds until = now_ + kSettleTime; now_ < until;) tick(kSettleTime);
        std::vector<RankStatus> statuses(node_of_rank_.size());
        statuses[0] = status_of_lost(hub);
        statuses[rank_] = own_status();
        const Verdict verdict = diagnose({.kind = Alarm::Kind::Lost, .rank = 0}, statuses, timeout_);
        hub.send(Message::Verdict, verdict);  // If rank 0 wakes, it must not take this rank's exit for the cause.
        // When only this rank's alarm went unanswered, no other rank knows yet.
        conclude(verdict, !is_lost(hub));
        return;
      }
    }
  }

  /// Waits briefly for messages, handles them, and moves the clock on.
  void tick(Seconds patience = kHeartbeatPeriod) {
    std::vector<int> descriptors{health_->wake_descriptor()};
    for (const Peer& peer : peers_) descriptors.push_back(peer.channel.socket().get());
    wait_readable(descriptors, patience);
    health_->clear_wake();

    const auto reading = Clock::now();
    const Seconds elapsed = std::min<Seconds>(reading - std::exchange(last_reading_, reading), 2 * kHeartbeatPeriod);
    now_ += elapsed;
    const bool beat = now_ >= next_heartbeat_;
    if (beat) next_heartbeat_ = now_ + kHeartbeatPeriod;
    const bool all_were_alive = std::ranges::none_of(peers_, &Peer::died_first);
    const uint64_t collectives = rank_ == 0 ? collectives_of_all() : health_->activity().serial;
    for (Peer& peer : peers_) {
      peer.silence += elapsed;
      while (const auto line = peer.channel.receive()) handle(peer, json::parse(*line));
      if (all_were_alive && !peer.channel.open()) peer.died_first = true;
      if (beat) peer.send(Message::Heartbeat, collectives);
    }
    // With many ranks, heartbeats would otherwise wake rank 0 thousands of times a second.
    if (constexpr size_t kManyPeers = 16; peers_.size() > kManyPeers) std::this_thread::sleep_for(kSettleTime / 2);
  }

  void handle(Peer& peer, const json& message) {
    peer.silence = {};
    const json& body = message.at(1);
    switch (message.at(0).get<Message>()) {
      case Message::Heartbeat:
        peer.collectives = body;
        break;
      case Message::Alarm:
        if (!alarm_) alarm_ = body.get<Alarm>();
        break;
      case Message::Probe:
        peer.send(Message::Status, own_status());
        break;
      case Message::Status:
        peer.status = body.get<RankStatus>();
        break;
      case Message::Verdict:
        conclude(body.get<Verdict>());
        break;
      case Message::Goodbye:
        peer.said_goodbye = true;
        break;
    }
  }

  /// A count that grows whenever any rank begins a collective.
  [[nodiscard]] uint64_t collectives_of_all() const {
    uint64_t count = health_->activity().serial;
    for (const Peer& peer : peers_) count += peer.collectives;
    return count;
  }

  std::optional<Alarm> own_alarm() {
    if (auto raised = health_->alarm()) return raised;
    const Activity activity = health_->activity();
    // A rank whose program has ended waits for as long as a group of the others is at work.
    const uint64_t progress = activity.call.operation == Operation::Finish ? collectives_of_all() : activity.serial;
    if (std::exchange(timed_progress_, progress) != progress || !activity.waiting) waiting_since_ = now_;
    if (now_ - waiting_since_ <= timeout_) return std::nullopt;
    return Alarm{.kind = Alarm::Kind::Overdue, .rank = rank_, .members = *activity.members};
  }

  [[nodiscard]] RankStatus own_status() const {
    const Activity activity = health_->activity();
    if (!activity.members) return {.state = State::Running};
    const State state = activity.waiting ? State::Waiting : State::Running;
    if (activity.call.operation >= Operation::Send) return {state, activity.call.describe()};
    const bool in_subgroup = activity.members->size() < node_of_rank_.size();
    return {.state = state,
            .collective = concat(activity.call.describe(), " (collective ", activity.call.sequence,
                                 in_subgroup ? " of the group of " + name_ranks(*activity.members) : "", ')')};
  }

  [[nodiscard]] bool is_lost(const Peer& peer) const {
    return !peer.channel.open() || peer.silence > std::max(timeout_, kStatusPatience);
  }

  static RankStatus status_of_lost(const Peer& peer) {
    if (peer.channel.open()) return {.state = State::Silent};
    return {.state = peer.died_first ? State::Dead : State::DeadLater};
  }

  /// On each node the thrower speaks, or else the lowest rank that still can.
  void conclude(const Verdict& verdict, bool must_announce = false) {
    const auto can_announce = [&](int rank) {
      return node_of_rank_[rank] == node_of_rank_[rank_] && std::ranges::count(verdict.lost, rank) == 0;
    };
    int announcer = verdict.thrower;
    if (announcer < 0 || !can_announce(announcer)) {
      announcer = rank_;
      for (auto rank = static_cast<int>(node_of_rank_.size()); rank-- > 0;) {
        if (can_announce(rank)) announcer = rank;
      }
    }
    health_->conclude({verdict, verdict.message_for(rank_), must_announce || announcer == rank_});
  }

  std::shared_ptr<Health> health_;
  int rank_;
  std::vector<int> node_of_rank_;
  Seconds timeout_;
  std::vector<Peer> peers_;
  std::atomic<bool> finishing_ = false;
  std::atomic<bool> stopping_ = false;

  Clock::time_point last_reading_ = Clock::now();
  Seconds now_{0};
  Seconds next_heartbeat_{0};
  Seconds waiting_since_{0};
  uint64_t timed_progress_ = 0;
  std::optional<Alarm> alarm_;
};

Watchdog::Watchdog(std::shared_ptr<Health> health, Setup setup)
    : loop_(std::make_unique<Loop>(std::move(health), std::move(setup))), thread_([this] { loop_->run(); }) {}

Watchdog::~Watchdog() {
  loop_->request_stop();
  if (thread_.joinable()) thread_.join();
}

void Watchdog::finish() {
  loop_->request_finish();
  if (thread_.joinable()) thread_.join();
}

}  // namespace lockstep::detail
