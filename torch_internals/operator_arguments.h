#pragma once

#include <ATen/core/ivalue.h>

namespace lockstep::detail {

/// Calls `visit` on each defined tensor in an operator's argument or result.
template <class Visitor>
void for_each_tensor_in(const c10::IValue& value, const Visitor& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& element : value.toListRef()) for_each_tensor_in(element, visit);
}

}  // namespace lockstep::detail
