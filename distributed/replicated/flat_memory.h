#pragma once

#include <memory>
#include <vector>

#include <lockstep/distributed/collectives/shared_tensor.h>
#include <lockstep/distributed/step/buckets.h>

namespace lockstep::detail {

/// Zeroed memory on each rank, which is handed out a bucket at a time.
class FlatMemory {
 public:
  /// With room for so many `copies` of each bucket. A collective, if it `tries_to_share`.
  FlatMemory(const Buckets& memory, int copies, bool tries_to_share);

  /// Whether every rank can address the others'.
  [[nodiscard]] bool is_shared() const { return shared_ != nullptr; }

  /// This rank's next block. If they are shared, `by_rank` gets where each rank has its own.
  at::Tensor take(const Bucket& bucket, std::vector<std::byte*>& by_rank);

 private:
  int rank_;
  std::shared_ptr<const SharedAllocation> shared_;
  at::Tensor private_;
  int64_t taken_ = 0;
};

}  // namespace lockstep::detail
