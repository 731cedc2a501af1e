// Flash attention takes no mask, but export makes one wherever a model would have looked at values or sizes to do
// without. So a node before each attention chooses its mask and its `is_causal` in each call.

#include <map>
#include <memory>

#include <lockstep/models/rewrites/mask_forecast.h>
#include <lockstep/models/rewrites/rewrites.h>

namespace lockstep::detail::exported {
namespace {

/// The mask of an attention that could do without it, or else kNoValue.
ValueId droppable_mask(const Node& node, const Graph& graph) {
  if (!node.is("aten::scaled_dot_product_attention") || !node.argument("is_causal")->is(false)) return kNoValue;
  const Operand& mask = *node.argument("attn_mask");
  if (mask.kind != Operand::Kind::Value) return kNoValue;
  // With other dimensions LibTorch uses plain operators, which alone have a second derivative.
  const size_t dimensions = graph.values[mask.value].meta.sizes.size();
  return dimensions == 2 || dimensions == 4 ? mask.value : kNoValue;
}

/// The arguments are a mask, and its kind as far as that is known. The results are `attn_mask` and `is_causal`.
void choose_simplest_mask(const Node& /*node*/, Stack& stack, const Call& /*call*/) {
  const at::Tensor mask = stack[0].toTensor();
  auto kind = mask.requires_grad() ? MaskKind::Other : static_cast<MaskKind>(stack[1].toInt());
  if (kind == MaskKind::Unknown && mask.is_cpu() && mask.scalar_type() == at::kBool) kind = kind_of_mask(mask);
  const bool is_dropped = kind == MaskKind::HidesNothing || kind == MaskKind::Causal;
  stack = {is_dropped ? c10::IValue() : mask, kind == MaskKind::Causal};
}

/// A node for the graph's start, with a result for each mask. It still needs its outputs.
Node forecast_of(const HostSlicer& slicer, const std::vector<ValueId>& masks) {
  const auto forecast = std::make_shared<MaskForecast>(slicer, masks);
  Node node{.target = "the forecast of attention's masks"};
  for (const ValueId id : forecast->sources()) node.inputs.push_back(Operand::of_value(id));
  node.run = [forecast](const Node&, Stack& stack, const Call& call) {
    const std::vector<MaskKind> kinds = forecast->kinds(stack, call.sizes);
    stack.clear();
    for (const MaskKind kind : kinds) stack.emplace_back(static_cast<int64_t>(kind));
  };
  return node;
}

/// Returns the nodes that forecast, and notes in `kinds` the value that holds the kind of each such mask. Masks go
/// together if they come from the same inputs, so that an encoder's padding does not hide a decoder's causal mask.
std::vector<Node> forecast_masks(Graph& graph, const HostSlicer& slicer, const std::set<ValueId>& masks,
                                 std::map<ValueId, ValueId>& kinds) {
  std::map<std::set<ValueId>, std::vector<ValueId>> groups;
  for (const ValueId mask : masks) {
    if (const std::optional<HostSlice> slice = slicer.slice_for({mask})) groups[slice->inputs].push_back(mask);
  }
  std::vector<Node> nodes;
  for (const auto& [inputs, group] : groups) {
    Node& node = nodes.emplace_back(forecast_of(slicer, group));
    for (const ValueId mask : group)
      node.outputs.push_back(kinds[mask] = graph.add_value({"a mask's kind", Value::Kind::Int}));
  }
  return nodes;
}

}  // namespace

int64_t simplify_attention_masks(Graph& graph, const std::vector<HeldInput>& held) {
  const Dataflow flow(graph);
  std::map<size_t, ValueId> masks;
  std::set<ValueId> settled;
  for (size_t place = 0; place < graph.nodes.size(); ++place) {
    const ValueId mask = flow.is_plain(place) ? droppable_mask(graph.nodes[place], graph) : kNoValue;
    if (mask == kNoValue) continue;
    masks[place] = mask;
    if (!flow.is_written_from(place, mask)) settled.insert(mask);
  }
  std::map<ValueId, ValueId> kinds;
  std::vector<Node> nodes = forecast_masks(graph, HostSlicer(graph, flow, held), settled, kinds);

  int64_t count = 0;
  for (size_t place = 0; place < graph.nodes.size(); ++place) {
    Node& node = graph.nodes[place];
    const ValueId mask = masks.contains(place) ? masks.at(place) : kNoValue;
    const bool is_forecast = kinds.contains(mask) && !flow.is_written_from(place, mask);
    if (is_forecast || (mask != kNoValue && graph.values[mask].meta.type == at::kBool)) {
      const ValueId chosen = graph.add_value({"the simplest mask"});
      const ValueId is_causal = graph.add_value({"is_causal", Value::Kind::Bool});
      const Operand kind =
          is_forecast ? Operand::of_value(kinds.at(mask)) : Operand::of(static_cast<int64_t>(MaskKind::Unknown));
      nodes.push_back({.target = "the choice of attention's mask",
                       .origin = node.origin,
                       .block = node.block,
                       .run = choose_simplest_mask,
                       .inputs = {Operand::of_value(mask), kind},
                       .outputs = {chosen, is_causal}});
      *node.argument("attn_mask") = Operand::of_value(chosen);
      *node.argument("is_causal") = Operand::of_value(is_causal);
      ++count;
    }
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
  return count;
}

}  // namespace lockstep::detail::exported
