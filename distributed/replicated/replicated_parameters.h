#pragma once

#include <memory>

#include <lockstep/distributed/replicated/flat_memory.h>
#include <lockstep/distributed/step/parameter_store.h>

namespace lockstep::detail {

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

}  // namespace lockstep::detail
