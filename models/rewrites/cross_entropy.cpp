#include <lockstep/models/rewrites/cross_entropy.h>

#include <ATen/core/Reduction.h>

#include <lockstep/kernels/kernels.h>
#include <lockstep/models/rewrites/dataflow.h>
#include <lockstep/models/rewrites/rewrites.h>

namespace lockstep::detail::exported {
namespace {

void take_mean_cross_entropy(const Node& node, Stack& stack, const Call& /*call*/) {
  const int64_t ignored = stack[node.op->schema().argumentIndexWithName("ignore_index").value()].toInt();
  stack = {mean_cross_entropy(stack[0].toTensor(), stack[1].toTensor(), ignored)};
}

}  // namespace

bool is_plain_mean_cross_entropy(const Node& node) {
  return node.is("aten::cross_entropy_loss") && node.argument("weight")->is_none() &&
         node.argument("reduction")->constant == int64_t{at::Reduction::Mean} &&
         node.argument("label_smoothing")->constant == 0.0;
}

int64_t fuse_cross_entropies(Graph& graph) {
  const Dataflow flow(graph);
  int64_t count = 0;
  for (size_t place = 0; place < graph.nodes.size(); ++place) {
    Node& node = graph.nodes[place];
    if (!flow.is_plain(place) || !is_plain_mean_cross_entropy(node)) continue;
    if (flow.is_written_from(place, node.inputs[0].value)) continue;  // Backward needs the logits.
    node.run = take_mean_cross_entropy;
    ++count;
  }
  return count;
}

}  // namespace lockstep::detail::exported
