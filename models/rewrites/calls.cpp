// Rewrites that keep a node, and choose a cheaper call by its arguments.

#include <ATen/core/Reduction.h>
#include <ATen/ops/ones.h>

#include <lockstep/kernels/kernels.h>
#include <lockstep/models/rewrites/dataflow.h>
#include <lockstep/models/rewrites/rewrites.h>

namespace lockstep::detail::exported {
namespace {

c10::IValue& given(const Node& node, Stack& stack, std::string_view name) {
  return stack[node.op->schema().argumentIndexWithName(name).value()];
}

/// On another device, looking at the mask would stall the host.
void attend_with_simplest_mask(const Node& node, Stack& stack, const Call& /*call*/) {
  const at::Tensor mask = given(node, stack, "attn_mask").toTensor();
  if (mask.is_cpu() && mask.scalar_type() == at::kBool && !given(node, stack, "is_causal").toBool()) {
    const std::array pairs{given(node, stack, "query").toTensor().size(-2),
                           given(node, stack, "key").toTensor().size(-2)};
    const bool hides_nothing = mask.all().item<bool>();
    if (hides_nothing || mask.eq(at::ones(pairs, at::kBool).tril_()).all().item<bool>()) {
      given(node, stack, "attn_mask") = c10::IValue();
      given(node, stack, "is_causal") = !hides_nothing;
    }
  }
  node.op->callBoxed(stack);
}

void take_mean_cross_entropy(const Node& node, Stack& stack, const Call& /*call*/) {
  stack = {mean_cross_entropy(stack[0].toTensor(), stack[1].toTensor(), given(node, stack, "ignore_index").toInt())};
}

int64_t reroute(Graph& graph, std::string_view name, const decltype(Node::run)& run,
                const std::function<bool(const Node&, size_t place, const Dataflow&)>& suits) {
  const Dataflow flow(graph);
  int64_t count = 0;
  for (size_t place = 0; place < graph.nodes.size(); ++place) {
    Node& node = graph.nodes[place];
    if (!flow.is_plain(place) || !node.is(name) || !suits(node, place, flow)) continue;
    node.run = run;
    ++count;
  }
  return count;
}

}  // namespace

int64_t simplify_attention_masks(Graph& graph) {
  return reroute(graph, "aten::scaled_dot_product_attention", attend_with_simplest_mask,
                 [&](const Node& node, size_t /*place*/, const Dataflow& /*flow*/) {
                   const ValueId mask = node.argument("attn_mask")->value;
                   if (mask == kNoValue) return false;
                   // With other dimensions LibTorch uses plain operators, which alone have a second derivative.
                   const TensorMeta& meta = graph.values[mask].meta;
                   return meta.type == at::kBool && (meta.sizes.size() == 2 || meta.sizes.size() == 4);
                 });
}

int64_t fuse_cross_entropies(Graph& graph) {
  return reroute(graph, "aten::cross_entropy_loss", take_mean_cross_entropy,
                 [](const Node& node, size_t place, const Dataflow& flow) {
                   const ValueId logits = node.inputs[0].value;
                   return node.argument("weight")->is_none() &&
                          node.argument("reduction")->constant == int64_t{at::Reduction::Mean} &&
                          node.argument("label_smoothing")->constant == 0.0 && logits != kNoValue &&
                          !flow.is_written_from(place, logits);  // Backward needs them.
                 });
}

}  // namespace lockstep::detail::exported
