#pragma once

#include <concepts>
#include <type_traits>
#include <utility>

#include <ATen/core/Tensor.h>
#include <ATen/ops/scalar_tensor.h>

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

}  // namespace lockstep::detail
