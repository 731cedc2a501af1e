#pragma once

#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

namespace detail {

/// The module itself, whether it is given directly, by pointer or in a `torch::nn::ModuleHolder`.
template <class Module>
auto& dereference(Module& module) {
  if constexpr (requires { module.named_parameters(); }) {
    return module;
  } else {
    return *module;
  }
}

template <class Items>
std::vector<NamedTensor> to_named_tensors(const Items& items) {
  std::vector<NamedTensor> result;
  for (const auto& item : items) {
    if constexpr (requires { item.key(); }) {
      result.push_back({item.key(), item.value()});
    } else if constexpr (requires { item.value; }) {
      result.push_back({item.name, item.value});
    } else {
      result.push_back(item);
    }
  }
  std::erase_if(result, [](const NamedTensor& item) { return !item.tensor.defined(); });
  return result;
}

/// The names of the buffers that Python's `state_dict` would leave out. LibTorch's own modules have none.
template <class Module>
std::vector<std::string> non_persistent_buffers([[maybe_unused]] const Module& module) {
  if constexpr (requires { dereference(module).non_persistent_buffers(); }) {
    return dereference(module).non_persistent_buffers();
  } else {
    return {};
  }
}

}  // namespace detail

/// A `torch::nn::Module` or `torch::jit::Module`, in any holder. Lockstep needs neither one's headers.
template <class Module>
concept ModuleLike = requires(Module& module) { module.named_parameters(); } ||
                     requires(Module& module) { (*module).named_parameters(); };

/// A module's parameters, under PyTorch's names. A tied parameter appears under each of its names.
template <ModuleLike Module>
std::vector<NamedTensor> named_parameters(const Module& module) {
  return detail::to_named_tensors(detail::dereference(module).named_parameters());
}

template <ModuleLike Module>
std::vector<NamedTensor> named_buffers(const Module& module) {
  return detail::to_named_tensors(detail::dereference(module).named_buffers());
}

}  // namespace lockstep
