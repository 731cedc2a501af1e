#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <c10/core/Device.h>

#include <lockstep/distributed/backends/network.h>
#include <lockstep/distributed/backends/shared_memory.h>
#include <lockstep/distributed/backends/shared_regions.h>
#include <lockstep/distributed/collectives/call.h>
#include <lockstep/distributed/collectives/gate.h>
#include <lockstep/distributed/collectives/layout.h>
#include <lockstep/distributed/scope.h>
#include <lockstep/distributed/watchdog/health.h>

namespace at {
class Tensor;
}

namespace lockstep::detail {

class Group;
class NcclLink;
class TensorCollectives;

/// What all the groups of a process share.
struct Fabric {
  std::shared_ptr<Health> health = std::make_shared<Health>();
  std::shared_ptr<Link> link;
  std::shared_ptr<NcclLink> nccl;  ///< Null under the other back ends.
  int rank = 0;
  std::vector<int> node_of_rank{0};
  bool shared_memory = false;
  bool rank_ordered = false;
  bool has_own_core = true;
  int next_tag = 0;

  static constexpr int kTagsOfGroup = 2;
};

/// Serves requests, which are calls that a rank may make alone. A rank that waits at the gate of any call of the group
/// serves those that it meets there, and then waits again.
class RequestHandler {
 public:
  virtual ~RequestHandler() = default;

  /// Of the differing `calls` that the ranks have brought to a gate, the requests to serve now, in order.
  [[nodiscard]] virtual std::vector<Call> choose(const std::vector<Call>& calls) const = 0;

  /// Runs on all ranks at once. `own` is what this rank passed with the request, or undefined if it made another call.
  virtual void serve(Group& group, const Call& request, const at::Tensor& own) = 0;

  /// All ranks have come to one call, so none is still to make an earlier request.
  virtual void note_meeting() = 0;

  [[nodiscard]] virtual bool expects_requests() const = 0;
};

/// A set of ranks, and the check that precedes each of their collectives. Use it through the Executor only.
class Group {
 public:
  /// A collective among `members`, which are ranks of the job and include this one. No other group of any of them
  /// may have the same `tag`, or the one after it.
  Group(std::shared_ptr<Fabric> fabric, std::vector<int> members, int tag);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(members_->size()); }
  [[nodiscard]] const std::vector<int>& members() const { return *members_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] bool uses_shared_memory() const { return node_ != nullptr; }
  [[nodiscard]] bool in_scope(Scope scope, int rank) const;

  /// Waits for every rank to make the same `call`, deals with the attachments, and runs `body` with
  /// the group's Collectives. A mismatch, or an exception from `body`, fails the job.
  template <class Body>
  void checked_call(const Call& call, const Attachment& attachment, Body&& body) {
    try {
      enter(call, attachment);
      std::forward<Body>(body)(*collectives_);
      fabric_->health->leave();
    } catch (...) {
      abandon();
    }
  }

  /// The same, for a `body` that takes the TensorCollectives that suit the call: NCCL's, or else the host's.
  template <class Body>
  void checked_tensor_call(const Call& call, const Attachment& attachment, Body&& body) {
    checked_call(call, attachment,
                 [&](Collectives& /*host*/) { std::forward<Body>(body)(tensor_collectives_for(call)); });
  }

  /// For the body of a call that all these ranks are in, be it another group's.
  [[nodiscard]] TensorCollectives& tensor_collectives_for(const Call& call) const;

  /// Null until the body of a call sets it.
  std::unique_ptr<RequestHandler> request_handler;

  /// Returns when all ranks have served it.
  void request(const Call& call, const at::Tensor& own);

  /// Lets the next gate check a `later` call too. If all ranks announce the same, that call needs no gate of its own,
  /// unless it has an attachment. So nothing that can keep a rank from making it may come between, as a request could.
  void announce(const Call& later) {
    announcement_ = request_handler && request_handler->expects_requests() ? 0 : later.hash();
  }

  /// Takes that back. All ranks call it.
  void withdraw_announcement() { cleared_call_ = 0; }

  /// What `rank` attached to the latest call, if that was not merged.
  [[nodiscard]] const std::byte* attachment_of(int rank) const { return gate_->attachment_of(rank); }

  template <class Value>
  [[nodiscard]] Value attached_value(int rank) const {
    Value value;
    std::memcpy(&value, attachment_of(rank), sizeof(value));
    return value;
  }

  /// Waits until `device` has done all that is on this thread's stream. Throws if the job has failed meanwhile.
  void await(c10::Device device) const;

  void barrier(const Call& call);
  void all_reduce(const Call& call, const Buffer& buffer);
  void broadcast(const Call& call, const Buffer& buffer);

  /// Every rank's bytes, of any lengths.
  std::vector<std::string> all_gather(const Call& call, std::string_view own);

  /// For a call's body: the collectives that join each rank to every other through the back end.
  [[nodiscard]] DirectCollectives& network() const { return *network_; }

  /// What one rank sends to or receives from another, who is the call's `root`.
  struct Message {
    Call call;
    Buffer buffer;
  };

  /// Sends and receives at once, among only the ranks concerned. A mismatch fails the job.
  void pass_messages(const std::optional<Message>& outgoing, const std::optional<Message>& incoming);

  /// The group of the ranks that pass the same `color`, ordered by `key`. Null for a negative color.
  std::shared_ptr<Group> split(const Call& call, int color, int key);

  /// Memory for each rank that all can address. There is none unless the whole group is in one shared-memory stage.
  SharedRegions share(const Call& call, size_t bytes);

 private:
  [[nodiscard]] Peers peers_among(const std::vector<int>& ranks) const;
  [[nodiscard]] std::unique_ptr<DirectCollectives> over_network(const std::vector<int>& ranks) const;
  void add_shared_memory_stage();
  [[nodiscard]] std::optional<Gate::Levels> gate_levels() const;
  void enter(const Call& call, const Attachment& attachment);
  [[nodiscard]] Call begin(Call call);
  [[nodiscard]] std::vector<Call> requests_at_gate() const;
  void check_message(const Call& own, const Call& of_peer) const;
  [[noreturn]] void report_mismatch() const;
  [[noreturn]] void abandon() const;

  std::shared_ptr<Fabric> fabric_;
  std::shared_ptr<const std::vector<int>> members_;
  int rank_;
  int tag_;
  Layout layout_;
  std::unique_ptr<DirectCollectives> network_;
  std::unique_ptr<NodeCollectives> node_;
  std::unique_ptr<Collectives> two_level_;
  Collectives* collectives_;  ///< The best of those three.
  std::optional<Gate> gate_;
  std::shared_ptr<TensorCollectives> through_host_;
  uint64_t sequence_ = 0;
  uint64_t announcement_ = 0;
  uint64_t cleared_call_ = 0;  ///< The hash that all ranks announced last, until that call is made.
};

}  // namespace lockstep::detail
