#pragma once

#include <memory>

#include <lockstep/distributed/collectives/dispatch.h>

namespace lockstep::detail {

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

/// This rank's shards of a model, as it offers them to the other ranks. Those need not make the same requests, or any,
/// so they may take different paths through a model, or skip it.
class ShardServer {
 public:
  virtual ~ShardServer() = default;

  /// Runs on all ranks at once, on the thread of each that has the Executor's turn. `whole` is the bucket on the ranks
  /// that made this request, and undefined on the others.
  virtual void serve(Group& group, const Call& request, const at::Tensor& whole) = 0;
};

/// Returns the number by which requests name the server, the same on all ranks. The world keeps the server until all
/// ranks have met after its last other owner has gone. A collective.
int64_t add_server(const World& world, const std::shared_ptr<ShardServer>& server);

/// Makes the current stream and the one that serves shards wait for each other. A request can be served within any
/// call, whose own ordering may cover neither.
inline void meet_communication_stream(c10::Device device) {
  const OnSideStream there_and_back(device, SideStream::Communication);
}

}  // namespace lockstep::detail
