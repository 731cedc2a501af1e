#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include <lockstep/core/tensor_tree.h>
#include <lockstep/models/exported/schema.h>

namespace lockstep::detail::exported {

/// How Python nests a graph's flat inputs or outputs: its pytree.
struct Structure {
  std::string name;  ///< Empty for an element of a tuple or list.
  std::string path;  ///< Such as "batch.images.0".
  std::vector<Structure> children;

  /// For a leaf, its place among the flat ones.
  std::optional<size_t> leaf;

  /// It is less for a child that Python takes by position before another. A dict's keys have none, and nor have
  /// keywords unless the file gives the signature.
  size_t position = kNoPosition;
  static constexpr size_t kNoPosition = SIZE_MAX;

  // Of an input's leaf. One that differs in these refuses another's tensor.
  size_t dimensions = 0;
  bool is_integral = false;

  [[nodiscard]] std::vector<std::string> leaf_paths() const;
  void for_each_leaf(const std::function<void(Structure&)>& visit);
};

/// From a GraphModule's JSON. The children are the parameters of `forward`, and `signature` lists the names of all
/// that it has, in their order. That is empty if they are not known.
Structure read_input_structure(const Json& module, const Json& signature);
Structure read_output_structure(const Json& module);

/// Leaves out the leaves that `is_kept` marks false, and what holds no others, and numbers the rest anew.
void keep_leaves(Structure& structure, const std::vector<bool>& is_kept);

/// The tensor for each leaf. Named arguments go to their names, and the others to what remains, in order. A level that
/// has only one child may be left out, or added. It throws if that order is only the example's, and could be wrong.
std::vector<at::Tensor> flatten(const Structure& structure, const TensorTree& arguments);

/// `arguments`, with `targets` as the input that is named for labels, or else as the last if just one is missing.
TensorTree with_targets(const Structure& structure, TensorTree arguments, const at::Tensor& targets);

TensorTree unflatten(const Structure& structure, std::span<const at::Tensor> leaves);

}  // namespace lockstep::detail::exported
