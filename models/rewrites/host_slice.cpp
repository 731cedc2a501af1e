#include <lockstep/models/rewrites/host_slice.h>

#include <algorithm>
#include <ranges>

#include <c10/core/GradMode.h>

#include <lockstep/models/exported/interpreter.h>
#include <lockstep/torch_internals/vmap.h>

namespace lockstep::detail::exported {
namespace {

/// Whether it gives the same on any device, in any memory format and every time.
bool is_repeatable(const Node& node) {
  if (!node.op) {
    return std::ranges::all_of(node.subgraphs,
                               [](const Graph& inner) { return std::ranges::all_of(inner.nodes, is_repeatable); });
  }
  const auto mentions = [&](const char* word) { return node.target.find(word) != std::string::npos; };
  return node.target.starts_with("aten.") && !node.run && !node.op->hasTag(at::Tag::nondeterministic_seeded) &&
         !mentions("empty") && !mentions("stride");
}

/// Whether the node takes only the shape and the type of this input.
bool takes_only_shape(const Node& node, size_t input) {
  if (!node.op || node.inputs[input].kind != Operand::Kind::Value) return false;
  const std::string& name = node.op->schema().name();
  if (input == 0) return name.starts_with("aten::new_") || name.ends_with("_like");
  return node.is_any({"aten::type_as", "aten::expand_as", "aten::view_as", "aten::reshape_as"});
}

void for_each_value_read(const Node& node, const std::function<void(ValueId)>& visit) {
  for (size_t input = 0; input < node.inputs.size(); ++input) {
    if (!takes_only_shape(node, input)) node.inputs[input].for_each_value(visit);
  }
}

/// Whether at most one axis beside the rows has more than one element.
bool is_per_token(const Value& value) {
  const auto is_long = [](const Size& size) { return !size.is_fixed || size.example != 1; };
  return std::ranges::count_if(value.meta.sizes | std::views::drop(1), is_long) <= 1;
}

}  // namespace

HostSlicer::HostSlicer(const Graph& graph, const Dataflow& flow, const std::vector<HeldInput>& held)
    : graph_(graph), flow_(flow) {
  for (const HeldInput& each : held) held_[graph.inputs[each.place]] = &each;
}

bool HostSlicer::is_size(ValueId id) const {
  const std::optional<size_t> maker = flow_.maker(id);
  return value(id).kind == Value::Kind::Int && value(id).meta.sizes.size() == 1 &&
         (!maker || graph_.nodes[*maker].target.starts_with("aten.sym_"));
}

bool HostSlicer::take_source(ValueId id, HostSlice& slice) const {
  if (value(id).kind != Value::Kind::Tensor || !flow_.writes(id).empty()) return false;
  const auto held = held_.find(id);
  if (held == held_.end()) {
    slice.inputs.insert(id);
    return is_per_token(value(id));
  }
  slice.constants.insert(id);
  const HeldInput::Kind kind = held->second->kind;
  const bool counts_writes = !held->second->tensor.is_inference();
  return counts_writes && (kind == HeldInput::Kind::Constant || kind == HeldInput::Kind::NonPersistentBuffer);
}

std::optional<HostSlice> HostSlicer::slice_for(const std::vector<ValueId>& wanted) const {
  HostSlice slice;
  bool is_possible = true;
  std::vector<size_t> waiting;
  const auto need_node = [&](size_t place) {
    if (slice.places.insert(place).second) waiting.push_back(place);
  };
  const auto need = [&](ValueId id) {
    if (is_size(id)) {
      slice.shapes.insert(id);
    } else if (const std::optional<size_t> maker = flow_.maker(id)) {
      need_node(*maker);
      std::ranges::for_each(flow_.writes(id), need_node);
    } else {
      is_possible = is_possible && take_source(id, slice);
    }
  };

  std::ranges::for_each(wanted, need);
  while (is_possible && !waiting.empty()) {
    const size_t place = waiting.back();
    waiting.pop_back();
    const Node& node = graph_.nodes[place];
    is_possible = is_repeatable(node);
    for_each_value_read(node, need);
    for (size_t input = 0; input < node.inputs.size(); ++input) {
      if (takes_only_shape(node, input)) slice.shapes.insert(node.inputs[input].value);
    }
    // A `vmap` is taken whole.
    if (const std::optional<size_t> start = flow_.vmap_start(place)) {
      need_node(*start);
      if (place + 1 < graph_.nodes.size() && flow_.vmap_start(place + 1) == start) need_node(place + 1);
    }
  }
  return is_possible ? std::optional(std::move(slice)) : std::nullopt;
}

std::vector<ValueId> HostSlicer::digests_of(const HostSlice& slice, const std::vector<ValueId>& wanted) const {
  std::set<ValueId> from_inputs = slice.inputs;
  std::set<ValueId> dear;
  std::set<ValueId> digests;
  const auto cut_at = [&](ValueId id) {
    if (from_inputs.contains(id)) digests.insert(id);
  };
  for (const size_t place : slice.places) {
    const Node& node = graph_.nodes[place];
    bool is_cheap = flow_.is_plain(place) && flow_.pure_maker(node.outputs[0]) && is_per_token(value(node.outputs[0]));
    bool reads_inputs = false;
    bool reads_tensors = false;
    for_each_value_read(node, [&](ValueId id) {
      is_cheap = is_cheap && !dear.contains(id);
      reads_inputs = reads_inputs || from_inputs.contains(id);
      reads_tensors = reads_tensors || value(id).kind == Value::Kind::Tensor || dear.contains(id);
    });
    if (is_cheap && reads_inputs) from_inputs.insert(node.outputs[0]);
    const bool is_arithmetic = !node.op && node.subgraphs.empty() && !reads_tensors;
    if (is_cheap || is_arithmetic) continue;
    dear.insert(node.outputs.begin(), node.outputs.end());
    for_each_value_read(node, cut_at);
  }
  std::ranges::for_each(wanted, cut_at);
  return {digests.begin(), digests.end()};
}

Graph HostSlicer::graph_for(const HostSlice& slice, const std::vector<ValueId>& wanted) const {
  // A tensor may be read in one place and give only its shape in another, so its stand-in has a number of its own.
  const auto stand_in = [&](ValueId id) { return is_size(id) ? id : id + graph_.values.size(); };
  std::vector<ValueId> inputs(slice.inputs.begin(), slice.inputs.end());
  inputs.insert(inputs.end(), slice.constants.begin(), slice.constants.end());
  std::ranges::transform(slice.shapes, std::back_inserter(inputs), stand_in);

  const HostSlice part = slice_for(wanted).value();
  std::vector<Node> nodes;
  for (const size_t place : part.places) {
    Node& node = nodes.emplace_back(graph_.nodes[place]);
    for (size_t input = 0; input < node.inputs.size(); ++input) {
      if (takes_only_shape(node, input)) node.inputs[input].value = stand_in(node.inputs[input].value);
    }
  }
  return graph_of(std::move(nodes), inputs, wanted);
}

Stack run_on_host(const Graph& graph, Stack arguments) {
  const c10::NoGradGuard no_grad;
  const VmapScope vmap;
  return run_graph(graph, std::move(arguments), {at::kCPU, {}, {}});
}

}  // namespace lockstep::detail::exported
