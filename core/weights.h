#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <lockstep/core/module.h>
#include <lockstep/core/safetensors.h>

namespace lockstep {

/// A module's parameters and buffers, under the names of PyTorch's `state_dict`. They are not copies.
template <ModuleLike Module>
TensorMap weights_of(const Module& module) {
  TensorMap weights;
  for (const auto& list : {named_parameters(module), named_buffers(module)}) {
    for (const auto& [name, tensor] : list) weights[name] = tensor;
  }
  return weights;
}

namespace detail {

/// `tensor`, detached, with one element along each dimension in which `layout` is expanded and so repeats itself. Only
/// that much of an expanded tensor can be written to.
at::Tensor distinct_elements(const at::Tensor& tensor, const at::Tensor& layout);

/// One line for each name, shape or type in which `found` differs from `wanted`. A tensor that is wanted under
/// several names need be found under only one, since Python saves tied weights so.
std::vector<std::string> list_differences(const TensorMap& wanted, const TensorMap& found);

/// Copies `sources` into `targets` in place. If they differ, it changes nothing and throws a list of the differences.
void copy_by_name(const TensorMap& targets, const TensorMap& sources, const std::string& source_name);

}  // namespace detail

/// Writes a safetensors file that Python's `load_state_dict(load_file(path))` accepts. It is not a collective, so
/// call it on one rank.
template <ModuleLike Module>
void save_weights(const Module& module, const std::filesystem::path& path) {
  save_safetensors(path, {.tensors = weights_of(module), .metadata = {{"format", "pt"}}});
}

/// Copies a file's tensors into a module by name. Any difference in names, shapes or types is an error.
template <ModuleLike Module>
void load_weights(const Module& module, const std::filesystem::path& path) {
  detail::copy_by_name(weights_of(module), load_safetensors(path).tensors, path.string());
}

}  // namespace lockstep
