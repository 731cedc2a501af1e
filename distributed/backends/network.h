#pragma once

#include <memory>
#include <vector>

#include <lockstep/distributed/backends/collectives.h>
#include <lockstep/distributed/backends/link.h>

namespace lockstep::detail {

/// Some of the job's ranks, and how they reach each other. A lone one needs no link.
struct Peers {
  std::shared_ptr<Link> link;
  std::vector<int> members;
  int rank;  ///< This one's place in `members`.
  int tag;
};

/// Collectives as direct exchanges between each pair of ranks. Each part of a reduction travels once, to its owner, who
/// combines the parts in rank order. So every back end gives the same bits for every type.
class DirectCollectives : public Collectives {
 public:
  explicit DirectCollectives(Peers peers);

  void all_gather(const Buffer& whole, const Partition& parts) override;
  void reduce_scatter(const Buffer& whole, const Partition& parts, Reduction reduction) override;
  void gather(const Buffer& own, const Buffer& whole, const Partition& parts, int root) override;
  void scatter(const Buffer& own, const Buffer& whole, const Partition& parts, int root) override;

  /// `longest` is the most elements that any rank sends to any.
  virtual void all_to_all(const Buffer& sent, const Partition& by_receiver, const Buffer& received,
                          const Partition& by_sender, int64_t longest);

 protected:
  [[nodiscard]] const Peers& peers() const { return peers_; }

  /// Memory that lasts until the next call.
  Buffer scratch(int64_t count, c10::ScalarType type);

 private:
  void send(int peer, const Buffer& buffer);
  void receive(int peer, const Buffer& buffer);
  void exchange();

  Peers peers_;
  std::vector<int> others_;
  std::vector<Transfer> sends_;
  std::vector<Transfer> receives_;
  std::vector<std::byte> scratch_;
};

/// The back end's own collectives wherever they give what Collectives promises, and direct exchanges otherwise.
std::unique_ptr<DirectCollectives> make_native_collectives(Peers peers);

}  // namespace lockstep::detail
