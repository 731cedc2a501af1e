#pragma once

#include <string>
#include <vector>

#include <lockstep/core/error.h>
#include <lockstep/models/exported/graph.h>

namespace lockstep::detail::exported {

/// A part of a sound file that this build cannot run. The rest of the file can still be read.
class Unsupported : public Error {
 public:
  using Error::Error;
};

struct NamedOperand {
  std::string name;  ///< Empty for one that goes by position.
  Operand operand;
};

/// Gives `node` the dispatcher's operator for `target`, such as "aten.linear.default", and `arguments` in the order and
/// the types of its schema.
void bind_operator(Node& node, const std::string& target, const std::vector<NamedOperand>& arguments,
                   const Graph& graph);

/// Binds a node that calls a function of Python's: arithmetic on sizes, or a part of `vmap`.
void bind_function(Node& node, const std::vector<NamedOperand>& arguments);

/// Binds a node of `torch.ops.higher_order`, which runs its subgraphs or another operator.
void bind_higher_order(Node& node, const std::vector<NamedOperand>& arguments, const Graph& graph);

}  // namespace lockstep::detail::exported
