#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/core/module.h>
#include <lockstep/formats/safetensors.h>
#include <lockstep/formats/weight_files.h>

namespace lockstep {

namespace detail {

/// With the non-persistent buffers, which a resumed run needs.
template <ModuleLike Module>
TensorMap all_weights_of(const Module& module) {
  TensorMap weights;
  for (const auto& list : {lockstep::named_parameters(module), lockstep::named_buffers(module)}) {
    for (const auto& [name, tensor] : list) weights[name] = tensor;
  }
  return weights;
}

}  // namespace detail

/// A module's parameters and buffers, under the names of PyTorch's `state_dict`. They are not copies.
template <ModuleLike Module>
TensorMap weights_of(const Module& module) {
  TensorMap weights = detail::all_weights_of(module);
  for (const std::string& name : detail::non_persistent_buffers(module)) weights.erase(name);
  return weights;
}

struct LoadOptions {
  /// Whether a name that only the model or only the file has is an error. A shape that differs always is.
  bool strict = true;

  /// Gives the model's name for one in the file, or nothing to leave that tensor out.
  std::function<std::optional<std::string>(const std::string& name)> rename;

  /// Whether floating-point tensors may have another type than the model's. A value that would overflow is an error.
  bool convert_types = false;
};

/// The names are the model's, and those that `rename` gave.
struct LoadReport {
  std::vector<std::string> missing;  ///< These keep their values.
  std::vector<std::string> unexpected;
  std::vector<std::string> converted;
};

namespace detail {

LoadReport load_by_name(const TensorMap& targets, const TensorMap& sources, const std::string& source_name,
                        const LoadOptions& options);

LoadReport load_from_files(const TensorMap& targets, const std::filesystem::path& path, const LoadOptions& options);

/// `tensor`, detached, with one element along each dimension in which `layout` is expanded and so repeats itself. Only
/// that much of an expanded tensor can be written to.
at::Tensor distinct_elements(const at::Tensor& tensor, const at::Tensor& layout);

/// One line for each name, shape or type in which `found` differs from `wanted`. A tensor that is wanted under
/// several names need be found under only one, since Python saves tied weights so.
std::vector<std::string> list_differences(const TensorMap& wanted, const TensorMap& found);

/// Copies `sources` into `targets` in place. If they differ, it changes nothing and throws a list of the differences.
void copy_by_name(const TensorMap& targets, const TensorMap& sources, const std::string& source_name);

/// Whether training sets its values, as it does not those of a mask or a frozen parameter.
bool is_learnt(const std::string& name, const at::Tensor& weight);

/// Whether `values` hold NaN, or infinity although they `are_learnt`.
bool are_spoilt(const at::Tensor& values, bool are_learnt);

void save_unless_spoilt(const TensorMap& weights, const std::filesystem::path& path);

}  // namespace detail

/// Writes a safetensors file that Python's `load_state_dict(load_file(path))` accepts. It is not a collective, so
/// call it on one rank. Sharded parameters come from the other ranks, one at a time, while those wait in a collective.
/// The file is whole: it has the frozen weights too, and a tied one under each of its names.
///
/// It throws, and writes nothing, if a weight holds NaN, or if one that training sets holds infinity.
template <ModuleLike Module>
void save_weights(const Module& module, const std::filesystem::path& path) {
  detail::save_unless_spoilt(weights_of(module), path);
}

/// Copies a safetensors file's tensors into a module by name, in place. If they do not fit, it changes nothing and
/// throws a list of the differences. Call it before wrapping, or on every rank. It holds one of the file's tensors at a
/// time, and is a collective only for sharded parameters.
///
/// `path` may also be Hugging Face's index of several such files, or a model's or a checkpoint's folder.
///
/// A frozen parameter that keeps the file's values costs once: DataParallel maps it from the file, so that a node's CPU
/// ranks share it, and checkpoints name it instead of holding it. So keep the file, and do not write into it.
template <ModuleLike Module>
LoadReport load_weights(const Module& module, const std::filesystem::path& path, const LoadOptions& options = {}) {
  return detail::load_from_files(weights_of(module), path, options);
}

}  // namespace lockstep
