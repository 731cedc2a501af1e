#pragma once

#include <deque>
#include <list>

#include <lockstep/launch/nodes/admission.h>
#include <lockstep/launch/nodes/node_link.h>
#include <lockstep/launch/supervisor.h>

namespace lockstep::launch {

enum class Stage : uint8_t { Admitted, Arrived, Running, Ended, Dismissed };

enum class Trust : uint8_t {
  Founder,   ///< It was there at the start, so the job has never been seen to work without it.
  Newcomer,  ///< It joined later.
  Doubted,   ///< It was in an attempt that failed. The job is to go on without it, and then to try it again, singly.
  Proven,
};

/// What the coordinator knows of a member.
struct Node {
  NodeLink link;
  Stage stage = Stage::Admitted;
  Trust trust = Trust::Founder;
  int ranks = 0;
  int nodes = 0;   ///< Its own --nnodes.
  int number = 0;  ///< Its --node-rank, or its latest place.
  Attempt next;    ///< As it knew the job when it arrived.
  Ending ending;
  bool is_leaving = false;

  [[nodiscard]] bool is_ready() const { return stage == Stage::Arrived || stage == Stage::Ended; }

  void dismiss(int status, const std::string& reason = "") {
    stage = Stage::Dismissed;
    link.send({NodeMessage::Kind::Dismiss, {status}, reason});
  }
};

/// The coordinator's members. It admits them, follows their stages, and passes on their failures. Nothing blocks.
class Roster final : public OtherNodes {
 public:
  /// What has become of the members in the present attempt.
  struct Outcome {
    int status = kExitSuccess;  ///< The first other one.
    bool has_failed = false;
    bool has_lost_node = false;  ///< Planned or not.
    bool has_finished_node = false;
    std::deque<Failure> news;  ///< For this launcher to print.
  };

  explicit Roster(const Options& options) : options_(options) {}

  std::optional<Failure> failure_elsewhere() override;
  void announce(const Failure& failure) override { spread(failure, nullptr); }
  [[nodiscard]] bool wants_resize() const override { return count(Stage::Arrived) > 0 && has_room(); }

  /// For while this node has no ranks.
  void wait_a_moment();

  [[nodiscard]] int count(Stage stage) const;
  void keep_as_spare(Node& node) const;

  std::optional<Doorkeeper> door;
  std::list<Node> nodes;  ///< The oldest first.
  Outcome outcome;
  std::chrono::steady_clock::time_point latest_arrival = std::chrono::steady_clock::now();

 private:
  [[nodiscard]] bool has_room() const { return 1 + count(Stage::Running) + count(Stage::Ended) < options_.nodes; }
  void attend(bool has_ranks);
  void hear(Node& node, const NodeMessage& message);
  void note_ending(Node& node, const std::vector<int>& numbers);
  void spread(const Failure& failure, const Node* origin);

  const Options& options_;
};

}  // namespace lockstep::launch
