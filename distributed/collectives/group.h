#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <c10/core/Device.h>

#include <lockstep/distributed/backends/collectives.h>
#include <lockstep/distributed/backends/link.h>
#include <lockstep/distributed/backends/shared_regions.h>
#include <lockstep/distributed/collectives/call.h>
#include <lockstep/distributed/collectives/layout.h>
#include <lockstep/distributed/scope.h>
#include <lockstep/distributed/watchdog/health.h>

namespace lockstep::detail {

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
  bool has_own_core = true;
  int next_tag = 0;
};

/// A set of ranks, and the check that precedes each of their collectives. Use it through the Executor only.
class Group {
 public:
  /// Values this small travel with the call itself, so that checking the call costs them nothing.
  static constexpr int64_t kAttachmentBytes = 256 - sizeof(Call);

  /// A collective among `members`, which are ranks of the job and include this one. No other group of any of them
  /// may have the same `tag`.
  Group(std::shared_ptr<Fabric> fabric, std::vector<int> members, int tag);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(members_->size()); }
  [[nodiscard]] const std::vector<int>& members() const { return *members_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] bool uses_shared_memory() const { return uses_shared_memory_; }
  [[nodiscard]] bool in_scope(Scope scope, int rank) const;

  /// Waits for every rank to make the same `call`, hands each the others' attachments, and runs `body`
  /// with the group's Collectives. A mismatch, or an exception from `body`, fails the job.
  template <class Body>
  void checked_call(const Call& call, const Buffer& attachment, Body&& body) {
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
  void checked_tensor_call(const Call& call, const Buffer& attachment, Body&& body) {
    checked_call(call, attachment,
                 [&](Collectives& /*host*/) { std::forward<Body>(body)(tensor_collectives_for(call)); });
  }

  /// What `rank` attached to the latest call.
  [[nodiscard]] const std::byte* attachment_of(int rank) const { return envelopes_[rank].attachment.data(); }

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

  /// The group of the ranks that pass the same `color`, ordered by `key`. Null for a negative color.
  std::shared_ptr<Group> split(const Call& call, int color, int key);

  /// Memory for each rank that all can address. There is none unless the whole group is in one shared-memory stage.
  SharedRegions share(const Call& call, size_t bytes);

 private:
  struct Envelope {
    Call call;
    alignas(double) std::array<std::byte, kAttachmentBytes> attachment;
  };

  [[nodiscard]] std::unique_ptr<Collectives> over_network(const std::vector<int>& ranks, int tag) const;
  void add_shared_memory_stage(int tag);
  [[nodiscard]] TensorCollectives& tensor_collectives_for(const Call& call) const;
  void enter(const Call& call, const Buffer& attachment);
  [[noreturn]] void report_mismatch() const;
  [[noreturn]] void abandon() const;

  std::shared_ptr<Fabric> fabric_;
  std::shared_ptr<const std::vector<int>> members_;
  int rank_;
  Layout layout_;
  std::unique_ptr<Collectives> collectives_;
  std::shared_ptr<TensorCollectives> through_host_;
  bool uses_shared_memory_ = false;
  uint64_t sequence_ = 0;
  std::vector<Envelope> envelopes_;
  Partition envelope_parts_;
};

}  // namespace lockstep::detail
