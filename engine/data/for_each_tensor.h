#pragma once

#include <functional>
#include <optional>
#include <ranges>
#include <tuple>
#include <type_traits>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

using TensorVisitor = std::function<void(at::Tensor&)>;

/// Calls `visit` on each defined tensor of `value`, which is a tensor, has a `for_each_tensor(visit)` of its own, or is
/// a pair, tuple, optional, map or other range of such. Anything else holds none.
template <class Value>
void for_each_tensor([[maybe_unused]] Value& value, [[maybe_unused]] const TensorVisitor& visit) {
  if constexpr (std::is_const_v<Value>) {
  } else if constexpr (std::same_as<Value, at::Tensor>) {
    if (value.defined()) visit(value);
  } else if constexpr (requires { value.for_each_tensor(visit); }) {
    value.for_each_tensor(TensorVisitor([&](at::Tensor& tensor) { for_each_tensor(tensor, visit); }));
  } else if constexpr (requires {
                         typename Value::TargetType;
                         value.data;
                       }) {  // A torch::data::Example.
    for_each_tensor(value.data, visit);
    if constexpr (requires { value.target; }) for_each_tensor(value.target, visit);
  } else if constexpr (std::ranges::range<Value>) {
    using Element = std::ranges::range_value_t<Value>;
    if constexpr (std::is_class_v<Element> && !std::same_as<Element, Value> &&
                  std::is_lvalue_reference_v<std::ranges::range_reference_t<Value>>) {
      for (auto& element : value) for_each_tensor(element, visit);
    }
  } else if constexpr (requires { std::tuple_size<Value>::value; }) {
    std::apply([&](auto&... parts) { (for_each_tensor(parts, visit), ...); }, value);
  } else if constexpr (requires { requires std::same_as<Value, std::optional<typename Value::value_type>>; }) {
    if (value) for_each_tensor(*value, visit);
  }
}

}  // namespace lockstep::detail
