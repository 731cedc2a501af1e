#pragma once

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

  [[nodiscard]] std::vector<std::string> leaf_paths() const;
};

/// From a GraphModule's JSON. The children are the parameters of `forward`.
Structure read_input_structure(const Json& module);
Structure read_output_structure(const Json& module);

/// Leaves out the leaves that `is_kept` marks false, and what holds no others, and numbers the rest anew.
void keep_leaves(Structure& structure, const std::vector<bool>& is_kept);

/// The tensor for each leaf. Named arguments go to their names, and the others to what remains, in order. A level that
/// has only one child may be left out, or added.
std::vector<at::Tensor> flatten(const Structure& structure, const TensorTree& arguments);

TensorTree unflatten(const Structure& structure, std::span<const at::Tensor> leaves);

}  // namespace lockstep::detail::exported
