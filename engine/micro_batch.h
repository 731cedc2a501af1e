#pragma once

// What lets one compiled step serve every type of batch.

#include <concepts>
#include <functional>
#include <memory>
#include <optional>
#include <ranges>

#include <lockstep/distributed/data_parallel.h>
#include <lockstep/engine/data/batch.h>
#include <lockstep/engine/data/for_each_tensor.h>
#include <lockstep/engine/engine.h>

namespace lockstep::detail {

template <class Function>
struct OnlyParameter {};

template <class Result, class Parameter>
struct OnlyParameter<std::function<Result(Parameter)>> : std::remove_cvref<Parameter> {};

template <class Function>
using BatchTakenBy = OnlyParameter<decltype(std::function(std::declval<Function>()))>::type;

/// A function of one batch, whose parameter has a named type.
template <class Function>
concept BatchFunction = requires { typename BatchTakenBy<Function>; };

struct ShareCounts;

/// One rank's share of a batch, and the work to do on it.
template <class Result>
struct MicroBatch {
  int64_t rows = 0;  ///< Its samples, also where they are packed in one row.
  bool has_tensors = false;

  /// Uploads the batch, and calls the function.
  std::function<Result()> run;

  /// If there are any, the step must add them up before `run`.
  std::shared_ptr<ShareCounts> counts = {};

  /// The batch, if it is packed, and the work on another that is on the rank's device. Both are for a PackingTrial.
  std::optional<Batch> packed = {};
  std::function<Result(const Batch&)> run_on = {};
};

/// The result holds a copy of `batch`, and refers to `function`.
template <class Result, class AnyBatch, class Function>
MicroBatch<Result> micro_batch(AnyBatch batch, Function& function, at::Device device) {
  static_assert(
      std::ranges::range<AnyBatch> || std::same_as<AnyBatch, at::Tensor> || requires { batch.sample_count(); } ||
          requires { batch.for_each_tensor(TensorVisitor()); } || requires { std::tuple_size<AnyBatch>::value; } ||
          requires { typename AnyBatch::TargetType; },
      "give the batch type a for_each_tensor, as lockstep::Batch has, so that it can be counted and uploaded");
  MicroBatch<Result> made{sample_count(batch), detail::has_tensor(batch)};
  // A range that holds no tensors, such as a vector of texts, is one of samples.
  if constexpr (std::ranges::sized_range<AnyBatch> && !requires { batch.sample_count(); }) {
    if (made.rows == 0 && (!made.has_tensors || !FieldsOfTensors<AnyBatch>)) made.rows = std::ranges::ssize(batch);
  }
  if constexpr (std::same_as<AnyBatch, Batch>) {
    if (batch.packing) {
      made.packed = batch;
      // NOLINTNEXTLINE(performance-unnecessary-value-param): the function may change its batch.
      made.run_on = [&function](Batch other) -> Result { return function(other); };
    }
  }
  made.run = [batch = std::move(batch), &function, device]() -> Result {
    AnyBatch local = batch;
    for_each_tensor(local, [&](at::Tensor& tensor) { tensor = upload(tensor, device); });
    return function(local);
  };
  return made;
}

}  // namespace lockstep::detail
