#pragma once

#include <ATen/core/Tensor.h>

#include <lockstep/distributed/collectives/call.h>

namespace lockstep::detail {

class Group;

/// A rank's wish to gather one bucket of a sharded model, or to add to the shards of its gradients.
struct ShardRequest {
  Operation operation;  ///< Fetch or Contribute.
  int64_t server;
  int64_t bucket;
  int64_t step = 0;

  static ShardRequest of(const Call& call) {
    return {call.operation, call.leading_shape[0], call.leading_shape[1], call.leading_shape[2]};
  }

  [[nodiscard]] Call call() const {
    return {
        .operation = operation, .label = Label("a sharded model's bucket"), .leading_shape = {server, bucket, step}};
  }
};

/// This rank's shards of a model, as a Group offers them to the other ranks.
///
/// Ranks need not make the same requests, or any. One that waits at the gate of any call of the group serves the
/// requests that it meets there, and then waits again. So ranks may take different paths through a model, or skip it.
class ShardServer {
 public:
  virtual ~ShardServer() = default;

  /// Runs on all ranks at once, on the thread of each that has the Executor's turn. `whole` is the bucket on the ranks
  /// that made this request, and undefined on the others.
  virtual void serve(Group& group, const Call& request, const at::Tensor& whole) = 0;
};

}  // namespace lockstep::detail
