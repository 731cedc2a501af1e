#pragma once

#include <lockstep/distributed/backends/buffer.h>
#include <lockstep/distributed/backends/reduce_kernel.h>

namespace lockstep::detail {

/// Collectives on host memory among a fixed set of ranks, whose arguments are already known to agree. Calls block,
/// come from one thread at a time, and throw JobError once the job has failed.
class Collectives {
 public:
  Collectives(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Collectives() = default;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// Copies each rank's own part of `whole` to the same place on all the others.
  virtual void all_gather(const Buffer& whole, const Partition& parts) = 0;

  /// Leaves the reduction in each rank's own part of `whole`. An element of the other parts may become its
  /// reduction over some of the ranks, but never takes another's value: a gradient that is zero everywhere stays so.
  virtual void reduce_scatter(const Buffer& whole, const Partition& parts, Reduction reduction) = 0;

  /// In both, only `root` passes `whole`, and its `own` may be its part of that.
  virtual void gather(const Buffer& own, const Buffer& whole, const Partition& parts, int root) = 0;
  virtual void scatter(const Buffer& own, const Buffer& whole, const Partition& parts, int root) = 0;

  virtual void all_reduce(const Buffer& buffer, Reduction reduction);
  virtual void broadcast(const Buffer& buffer, int root);

  /// The buffers of the ranks other than `root` become unspecified.
  void reduce(const Buffer& buffer, Reduction reduction, int root);

  void barrier();

 protected:
  [[nodiscard]] static Partition split_evenly(const Buffer& buffer, int parts);

 private:
  int rank_;
  int size_;
};

}  // namespace lockstep::detail
