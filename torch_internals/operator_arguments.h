#pragma once

#include <ATen/core/ivalue.h>

namespace lockstep::detail {

/// A list and a dictionary whose types of elements are chosen at run time, as an operator that is called by name needs.
using BoxedList = c10::impl::GenericList;
using BoxedDict = c10::impl::GenericDict;

/// Calls `visit` on each defined tensor in an operator's argument or result.
template <class Visitor>
void for_each_tensor_in(const c10::IValue& value, const Visitor& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& element : value.toListRef()) for_each_tensor_in(element, visit);
}

}  // namespace lockstep::detail
