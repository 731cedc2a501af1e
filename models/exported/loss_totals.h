#pragma once

#include <string>
#include <vector>

#include <lockstep/models/exported/program.h>

namespace lockstep::detail::exported {

/// What a mean divides by, up to a constant factor.
struct MeanCount {
  enum class Kind : uint8_t {
    Targets,   ///< Those of a cross entropy that are not ignored, by their classes' weights.
    Elements,  ///< The product of `sizes`.
    Selected,  ///< The same, where the one symbol that no input has is the sum of a mask.
    AsRun,     ///< The elements of a tensor whose sizes are known only then.
    Divisor,   ///< The sum of a mask, by which the model divides.
  };

  Kind kind = Kind::Elements;
  std::vector<Operand> inputs = {};
  std::vector<Size> sizes = {};
  bool is_early = true;
};

/// A place where a graph adds up over the batch's rows. What is *early* follows from the inputs alone, so it can be had
/// without running the model.
struct RowTotal {
  const Node* node;
  bool is_early;
  std::optional<MeanCount> count = {};  ///< If it is a mean.
  int64_t elements = 1;                 ///< If it is early.

  /// If it is no result of the node, but a size that the node takes as a number: the place of that input.
  std::optional<size_t> size_input = {};
};

/// Unless there is an `obstacle`, the loss depends on the rows only through `totals`, and is linear in those that are
/// not early. They are in the order of their nodes.
struct LossTotals {
  std::vector<RowTotal> totals;
  std::string obstacle;
};

/// For a program that has a loss, and whose graph is as it was exported. The result points into that graph.
LossTotals find_loss_totals(const Program& program);

/// Whether the node only runs its one subgraph, as those of `no_grad` and `autocast` do.
bool is_plain_block(const Node& node);

/// Whether it takes no more than the sizes and the type of that input.
bool reads_only_shape(const Node& node, size_t input);

}  // namespace lockstep::detail::exported
