#pragma once

#include <memory>

#include <lockstep/distributed/collectives/shared_tensor.h>
#include <lockstep/distributed/step/gradient_store.h>
#include <lockstep/distributed/step/parameter_store.h>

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

/// Every rank has all parameters, and an update ends with their all-gathers.
class ReplicatedParameters : public ParameterStore {
 public:
  ReplicatedParameters(Buckets& memory, FlatMemory& flat);

  void publish(const ShardUpdate& update, const Arithmetic& arithmetic) final;
  [[nodiscard]] std::optional<Call> first_call(const ShardUpdate& update) const final;
  void check_edits(ReplicaCheck& replicas, int ranks_with_edits) const final;

 protected:
  [[nodiscard]] const Buckets& memory() const { return memory_; }

 private:
  /// There is at least one bucket. The first call is `call_for` the first.
  virtual void all_gather(const std::vector<size_t>& buckets);
  [[nodiscard]] virtual Call call_for(size_t bucket) const;

  const Buckets& memory_;
};

/// The same, but the all-gathers go on behind the step, and each operator waits for the parameters that it uses.
std::unique_ptr<ParameterStore> make_overlapped_parameters(Buckets& memory, FlatMemory& flat);

/// The gradients of all buckets keep their memory for as long as the model lives.
std::unique_ptr<GradientStore> make_resident_gradients(Buckets& memory, FlatMemory& flat);

/// For a lone rank on the CPU, whose buckets are one slot each. Its gradients never travel, so they can stay in
/// autograd's own tensors, and between steps their memory can serve the activations, as it does in PyTorch.
std::unique_ptr<GradientStore> make_spare_gradients(Buckets& memory);

}  // namespace lockstep::detail
