#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <lockstep/distributed/parallel/replica_check.h>
#include <lockstep/distributed/step/buckets.h>
#include <lockstep/distributed/step/shard_update.h>

namespace lockstep::detail {

inline constexpr const char* kUpdatedParameters = "the updated parameters";

/// Gives the parameters of Buckets their memory, and brings each rank's part of an update to the ranks that need it.
class ParameterStore {
 public:
  /// Updates this rank's elements. For each of the update's `by_rule` that this rank owns, it gets the whole parameter.
  using Arithmetic = std::function<void(const std::vector<at::Tensor>& whole)>;

  virtual ~ParameterStore() = default;

  /// Runs the arithmetic, and publishes its result. A collective.
  virtual void publish(const ShardUpdate& update, const Arithmetic& arithmetic) = 0;

  /// The first call that `publish` makes for an update of fused rules alone, if an earlier gate can check it.
  [[nodiscard]] virtual std::optional<Call> first_call(const ShardUpdate& /*update*/) const { return std::nullopt; }

  /// Makes what follows wait for all that `publish` has left travelling.
  virtual void await() {}

  /// Throws if the program's own edits have made copies of a parameter differ. A collective, for each step.
  virtual void check_edits(ReplicaCheck& /*replicas*/, int /*ranks_with_edits*/) const {}
};

}  // namespace lockstep::detail
