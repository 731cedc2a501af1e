#pragma once

// How a model's own loss on the shares of a batch gives its loss on the whole. There are two ways:
//
// - One mean has a *weight*, which the step applies after backward.
// - Any other loss needs the whole step's *counts* first. With those in the place of its own, and with its sums scaled
//   up from its rows to the step's, each share's loss counts by rows.

#include <optional>
#include <string>
#include <vector>

#include <lockstep/models/exported/graph.h>

namespace lockstep::detail::exported {

struct Program;

struct LossRule {
  /// For `lockstep inspect`, as in "is one mean, which counts by …".
  std::string description;

  /// Why the loss cannot be had from the shares of a batch. Empty if it can.
  std::string obstacle;

  /// The place of the output "loss_weight".
  std::optional<size_t> weight_output;

  /// The part of the graph that notes the counts, and how many numbers they are. 0 if the loss needs none.
  Graph counting;
  int64_t counts = 0;
  bool counting_writes_to_inputs = false;
};

/// What one run of a graph is told of its step, and tells of its share.
struct LossCounts {
  /// The step's counts, and its rows over the share's. Undefined if the share is all of the step.
  at::Tensor totals;
  at::Tensor scale;

  /// The weight, or from the counting graph the counts.
  std::vector<at::Tensor> noted = {};
};

/// Sets the rule of a program whose graph is as it was exported, and adds the nodes that it needs.
void choose_loss_rule(Program& program, bool counts_by_rows);

}  // namespace lockstep::detail::exported
