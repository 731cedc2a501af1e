// Flash attention takes no mask, but export makes one wherever a model would have looked at values or sizes to do
// without. So a node finds each mask's layout in each call, and attention chooses its way by that.

#include <map>
#include <memory>

#include <lockstep/models/rewrites/mask_forecast.h>
#include <lockstep/models/rewrites/masked_attention.h>
#include <lockstep/models/rewrites/rewrites.h>

namespace lockstep::detail::exported {
namespace {

constexpr std::string_view kAttention = "aten::scaled_dot_product_attention";

/// What attention gets in the place of its mask. A forecast has only the layout.
struct LaidOutMask final : torch::CustomClassHolder {
  at::Tensor mask;
  MaskLayout layout;

  static c10::IValue boxed(at::Tensor mask, MaskLayout layout) {
    auto box = c10::make_intrusive<LaidOutMask>();
    box->mask = std::move(mask);
    box->layout = std::move(layout);
    return c10::IValue::make_capsule(std::move(box));
  }

  static const LaidOutMask& in(const c10::IValue& box) { return static_cast<const LaidOutMask&>(*box.toCapsule()); }
};

/// The mask of an attention that could do without it.
struct DroppableMask {
  ValueId mask = kNoValue;
  bool is_settled = false;  ///< Whether nothing writes to it any more.
};

DroppableMask droppable_mask(size_t place, const Node& node, const Links& links) {
  if (!links.flow().is_plain(place) || !node.is(kAttention) || !node.argument("is_causal")->is(false)) return {};
  const Operand& mask = *node.argument("attn_mask");
  // With other dimensions LibTorch uses plain operators, which alone have a second derivative.
  if (links.dimensions(mask) != 2 && links.dimensions(mask) != 4) return {};
  return {mask.value, !links.flow().is_written_from(place, mask.value)};
}

/// The arguments are a mask, and its forecast or None.
void lay_out_mask(const Node& /*node*/, Stack& stack, const Call& /*call*/) {
  const at::Tensor mask = stack[0].toTensor();
  MaskLayout layout;
  if (!mask.requires_grad()) {
    if (!stack[1].isNone()) layout = LaidOutMask::in(stack[1]).layout;
    if (layout.needs_mask() && mask.is_cpu()) layout = layout_of_mask(mask);
  }
  stack = {LaidOutMask::boxed(mask, std::move(layout))};
}

void run_attention(const Node& /*node*/, Stack& stack, const Call& /*call*/) {
  const LaidOutMask* const laid_out = stack[3].isCapsule() ? &LaidOutMask::in(stack[3]) : nullptr;
  AttentionCall call{.query = stack[0].toTensor(),
                     .key = stack[1].toTensor(),
                     .value = stack[2].toTensor(),
                     .mask = laid_out != nullptr ? laid_out->mask : stack[3].toOptional<at::Tensor>(),
                     .dropout = stack[4].toDouble(),
                     .is_causal = stack[5].toBool(),
                     .scale = stack[6].toOptional<double>(),
                     .is_grouped = stack[7].toBool()};
  stack = {attend(std::move(call), laid_out != nullptr ? laid_out->layout : MaskLayout())};
}

/// A node for the graph's start, with a result for each mask. It still needs its outputs.
Node forecast_of(const std::shared_ptr<MaskForecast>& forecast) {
  Node node{.target = "the forecast of attention's masks"};
  for (const ValueId id : forecast->sources()) node.inputs.push_back(Operand::of_value(id));
  node.run = [forecast](const Node&, Stack& stack, const Call& call) {
    std::vector<MaskLayout> layouts = forecast->layouts(stack, call);
    stack.clear();
    for (MaskLayout& layout : layouts) stack.push_back(LaidOutMask::boxed({}, std::move(layout)));
  };
  return node;
}

/// Returns the nodes that forecast, and notes in `forecasts` the value that holds each such mask's. Masks go together
/// if they come from the same inputs, so that an encoder's padding does not hide a decoder's causal mask.
std::vector<Node> forecast_masks(Graph& graph, const Links& links, const HostSlicer& slicer,
                                 const std::set<ValueId>& masks, std::map<ValueId, ValueId>& forecasts) {
  std::map<std::set<ValueId>, std::vector<ValueId>> groups;
  for (const ValueId mask : masks) {
    if (const std::optional<HostSlice> slice = slicer.slice_for({mask})) groups[slice->inputs].push_back(mask);
  }
  std::vector<Node> nodes;
  for (const auto& [inputs, group] : groups) {
    std::vector<std::optional<MaskTerms>> terms;
    for (const ValueId mask : group) terms.push_back(MaskTerms::of(mask, links));
    Node& node = nodes.emplace_back(forecast_of(std::make_shared<MaskForecast>(slicer, group, std::move(terms))));
    for (const ValueId mask : group) node.outputs.push_back(forecasts[mask] = graph.add_value({"a mask's forecast"}));
  }
  return nodes;
}

/// What `repeated` was before each of its heads was repeated in place, until it had as many as `query`.
std::optional<Operand> before_repetition(const Operand& repeated, const Operand& query, const Links& links) {
  const Node* const reshape = links.maker(repeated, "aten::reshape");
  const Node* const expand = reshape != nullptr ? links.maker(reshape->inputs[0], "aten::expand") : nullptr;
  const Node* const unsqueeze =
      expand != nullptr ? links.maker(links.behind_no_ops(expand->inputs[0]), "aten::unsqueeze") : nullptr;
  if (unsqueeze == nullptr || unsqueeze->argument("dim")->constant != 2) return std::nullopt;
  const auto shape_of = [&](const Operand& tensor) {
    std::vector<int64_t> shape;
    for (const Size& size : links.tensor(tensor)->sizes) shape.push_back(size.example.value_or(-1));
    return shape;
  };
  const std::vector<int64_t> from = shape_of(unsqueeze->inputs[0]), queries = shape_of(query);
  if (from.size() != 4 || queries.size() != 4 || std::ranges::min(from) < 1) return std::nullopt;
  const bool repeats =
      shape_of(reshape->inputs[0]) == std::vector{from[0], from[1], queries[1] / from[1], from[2], from[3]} &&
      shape_of(repeated) == std::vector{from[0], queries[1], from[2], from[3]};
  return repeats ? std::optional(unsqueeze->inputs[0]) : std::nullopt;
}

/// Lets attention take keys and values before the graph repeats them for grouped queries.
void group_queries(Graph& graph) {
  const Links links(graph);
  const Dataflow& flow = links.flow();
  std::set<size_t> repetitions;
  for (size_t place = 0; place < graph.nodes.size(); ++place) {
    Node& node = graph.nodes[place];
    if (!flow.is_plain(place) || !node.is(kAttention)) continue;
    const std::optional<Operand> key = before_repetition(node.inputs[1], node.inputs[0], links);
    const std::optional<Operand> value = before_repetition(node.inputs[2], node.inputs[0], links);
    if (!key || !value) continue;
    // Only these copy. The views before them cost next to nothing.
    repetitions.insert({*flow.maker(node.inputs[1].value), *flow.maker(node.inputs[2].value)});
    node.inputs[1] = *key;
    node.inputs[2] = *value;
    *node.argument("enable_gqa") = Operand::of(true);
  }
  remove_unused(graph, repetitions);
}

}  // namespace

int64_t simplify_attention_masks(Graph& graph, const std::vector<HeldInput>& held) {
  group_queries(graph);
  const Links links(graph);
  const Dataflow& flow = links.flow();
  std::vector<DroppableMask> masks;
  std::set<ValueId> settled;
  for (size_t place = 0; place < graph.nodes.size(); ++place) {
    masks.push_back(droppable_mask(place, graph.nodes[place], links));
    if (masks.back().is_settled) settled.insert(masks.back().mask);
  }
  std::map<ValueId, ValueId> forecasts;
  std::vector<Node> nodes = forecast_masks(graph, links, HostSlicer(graph, flow, held), settled, forecasts);

  int64_t count = 0;
  std::map<ValueId, ValueId> laid_out;  // Of the masks that nothing writes to any more.
  for (size_t place = 0; place < graph.nodes.size(); ++place) {
    Node& node = graph.nodes[place];
    const auto [mask, is_settled] = masks[place];
    const bool is_forecast = is_settled && forecasts.contains(mask);
    const bool has_layout = is_forecast || (mask != kNoValue && graph.values[mask].meta.type == at::kBool);
    if (has_layout) {
      if (!laid_out.contains(mask)) {
        nodes.push_back(
            {.target = "the layout of attention's mask",
             .origin = node.origin,
             .block = node.block,
             .run = lay_out_mask,
             .inputs = {Operand::of_value(mask), is_forecast ? Operand::of_value(forecasts.at(mask)) : Operand()},
             .outputs = {laid_out[mask] = graph.add_value({"a mask and its layout"})}});
      }
      *node.argument("attn_mask") = Operand::of_value(laid_out.at(mask));
      if (!is_settled) laid_out.erase(mask);
    }
    if (has_layout || (flow.is_plain(place) && node.is(kAttention) && node.argument("enable_gqa")->is(true))) {
      node.run = run_attention;
      ++count;
    }
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
  return count;
}

}  // namespace lockstep::detail::exported
