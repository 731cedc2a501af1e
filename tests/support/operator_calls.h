#pragma once

#include <functional>
#include <set>
#include <string>

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

namespace lockstep::testing {

/// The names of the operators that `action` calls on this thread.
inline std::set<std::string> operators_called(const std::function<void()>& action) {
  static thread_local std::set<std::string>* own = nullptr;  // Gloo's threads inherit the callback.
  const auto note = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    if (own != nullptr) own->insert(call.name());
    return nullptr;
  };
  std::set<std::string> seen;
  own = &seen;
  const at::CallbackHandle handle = at::addThreadLocalCallback(at::RecordFunctionCallback(note));
  const auto remove = c10::make_scope_exit([&] {
    at::removeCallback(handle);
    own = nullptr;
  });
  action();
  return seen;
}

/// Those that would wait for a GPU that held their tensors.
inline std::set<std::string> waiting_operators(const std::function<void()>& action) {
  static const std::set<std::string> waiting{"aten::item",     "aten::nonzero", "aten::bincount", "aten::masked_select",
                                             "aten::_unique2", "aten::one_hot", "aten::equal",    "aten::index"};
  std::set<std::string> called = operators_called(action);
  std::erase_if(called, [](const std::string& name) { return !waiting.contains(name); });
  return called;
}

}  // namespace lockstep::testing
