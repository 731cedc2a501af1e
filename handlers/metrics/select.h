#pragma once

#include <concepts>
#include <type_traits>
#include <utility>

#include <ATen/core/Tensor.h>
#include <ATen/ops/scalar_tensor.h>

#include <lockstep/distributed/exact/piece.h>
#include <lockstep/engine/engine.h>

namespace lockstep::detail {

template <class Value>
concept TensorOrNumber = std::is_arithmetic_v<Value> || std::convertible_to<Value, at::Tensor>;

template <TensorOrNumber Value>
at::Tensor as_tensor(const Value& value) {
  if constexpr (std::is_arithmetic_v<Value>) {
    return at::scalar_tensor(static_cast<double>(value), at::kDouble);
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

/// Calls `take` with the engine's output, or in exact mode with that of each piece, as a part of that piece.
template <class Batch, class Output, class Take>
void for_each_output(Engine<Batch, Output>& engine, const Take& take) {
  if constexpr (requires { engine.output().pieces.front().detail_piece; }) {
    for (Output& piece : engine.output().pieces) {
      const InPiece within(piece.detail_piece.value());
      take(piece);
    }
    if (engine.detail_steps_by_piece()) return;
  }
  take(engine.output());
}

}  // namespace lockstep::detail
