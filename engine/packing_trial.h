#pragma once

#include <functional>

#include <lockstep/core/precision.h>
#include <lockstep/distributed/data_parallel.h>
#include <lockstep/engine/micro_batch.h>

namespace lockstep {

struct StepResult;

namespace detail {

/// Refuses a model through which one packed sample sees another. It runs the model on a few tokens, with other
/// neighbours each time, and leaves the generators and the model's buffers as they were.
class PackingTrial {
 public:
  PackingTrial(DataParallelBase model, Precision precision) : model_(std::move(model)), precision_(precision) {}

  /// Call it before each piece. Only the first packed one is tried, which waits for a GPU. It is a collective only if
  /// the model holds some.
  void check(const MicroBatch<StepResult>& piece);
  void check(const MicroBatch<TensorTree>& piece);

 private:
  struct Seen {
    TensorTree outputs;
    at::Tensor loss = {};
  };

  void check(const Batch& batch, const std::function<Seen(const Batch&)>& run);

  DataParallelBase model_;
  Precision precision_;
  bool has_passed_ = false;
};

}  // namespace detail
}  // namespace lockstep
