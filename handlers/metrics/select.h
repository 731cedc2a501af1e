#pragma once

#include <concepts>
#include <type_traits>
#include <utility>

#include <ATen/core/Tensor.h>

#include <lockstep/engine/data/sample_count.h>
#include <lockstep/engine/engine.h>

namespace lockstep::detail {

template <class Value>
concept TensorOrNumber = std::is_arithmetic_v<Value> || std::convertible_to<Value, at::Tensor>;

template <TensorOrNumber Value>
at::Tensor as_tensor(const Value& value) {
  if constexpr (std::is_arithmetic_v<Value>) {
    return MetricValue(static_cast<double>(value)).tensor();
  } else {
    return value;
  }
}

/// The predictions and targets in a step's output, or in what was selected from it.
template <class Value>
std::pair<at::Tensor, at::Tensor> predictions_and_targets(const Value& value) {
  if constexpr (TensorOrNumber<Value>) {
    return {as_tensor(value), {}};
  } else if constexpr (requires { value.predictions, value.targets; }) {
    return {value.predictions, value.targets};
  } else {
    const auto& [predictions, targets] = value;
    return {as_tensor(predictions), as_tensor(targets)};
  }
}

/// Calls `take` with the output and the number of each of this rank's pieces. See `Division::for_each_output`.
template <class Batch, class Output, class Take>
void for_each_output(Engine<Batch, Output>& engine, const Take& take, Division::Action end_batch) {
  if constexpr (std::same_as<Output, SupervisedOutput>) {
    const auto take_piece = [&](Output& output, int64_t piece) {
      const InPacking packing(output.detail_is_packed);
      take(output, piece);
    };
    engine.detail_division()->for_each_output(engine.output(), take_piece, end_batch);
  } else {
    const InPacking packing(engine.state().batch && is_packed(*engine.state().batch));
    take(engine.output(), engine.detail_division()->rank());
  }
}

}  // namespace lockstep::detail
