#include <lockstep/models/exported/loss_weight.h>

#include <algorithm>
#include <ranges>

#include <ATen/core/Reduction.h>

namespace lockstep::detail::exported {
namespace {

bool is_mean_over_targets(const Node& node, const Graph& graph) {
  const Operand* reduction = node.argument("reduction");
  const Operand* target = node.argument("target");
  return node.argument("ignore_index") != nullptr && node.argument("weight") != nullptr && reduction != nullptr &&
         reduction->constant.isInt() && reduction->constant.toInt() == at::Reduction::Mean && target != nullptr &&
         target->value != kNoValue && !c10::isFloatingType(graph.values[target->value].meta.type);
}

/// The arguments are the targets, the classes' weights and the target that is ignored.
void count_targets(const Node& /*node*/, Stack& stack, const Call& /*call*/) {
  const at::Tensor targets = stack[0].toTensor().flatten();
  const at::Tensor is_ignored = targets.eq(stack[2].toInt());
  if (stack[1].isNone()) {
    stack = {is_ignored.logical_not().sum()};
    return;
  }
  const at::Tensor weights =
      stack[1].toTensor().detach().index_select(0, targets.to(at::kLong).masked_fill(is_ignored, 0));
  stack = {weights.masked_fill(is_ignored, 0).sum(at::kDouble)};
}

}  // namespace

void add_loss_weight(Program& program) {
  if (!program.loss) return;
  Graph& graph = program.graph;
  std::vector<bool> feeds_loss(graph.values.size());
  feeds_loss[graph.outputs[*program.loss].value] = true;
  std::vector<const Node*> means;
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (std::ranges::none_of(node.outputs, [&](ValueId id) { return id != kNoValue && feeds_loss[id]; })) continue;
    if (is_mean_over_targets(node, graph)) means.push_back(&node);
    for (const Operand& input : node.inputs) input.for_each_value([&](ValueId id) { feeds_loss[id] = true; });
  }
  if (means.size() != 1) return;

  const Node& mean = *means.front();
  Node counting{.target = "the count of the loss's targets",
                .run = count_targets,
                .inputs = {*mean.argument("target"), *mean.argument("weight"), *mean.argument("ignore_index")},
                .outputs = {graph.values.size()}};
  graph.nodes.push_back(std::move(counting));
  graph.outputs.push_back(Operand::of_value(graph.values.size()));
  graph.values.emplace_back("loss weight");
  program.weighs_loss = true;
}

}  // namespace lockstep::detail::exported
