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

  /// Call it before each piece. The first packed one is tried, and ever fewer later ones, since a leak may have yet to
  /// grow. A trial waits for a GPU, and is a collective only if the model holds some.
  void check(const MicroBatch<StepResult>& piece);
  void check(const MicroBatch<TensorTree>& piece);

 private:
  struct Seen {
    TensorTree outputs;
    at::Tensor loss = {};
  };

  using Run = std::function<Seen(const Batch&)>;

  void check(const Batch& batch, const Run& run);

  /// How much other neighbours change the result of a sample of `length` tokens, as a part of that result.
  [[nodiscard]] double leak(const Batch& batch, int64_t length, const Run& run) const;

  DataParallelBase model_;
  Precision precision_;
  int64_t pieces_ = 0;
  int64_t next_trial_ = 1;
};

}  // namespace detail
}  // namespace lockstep
