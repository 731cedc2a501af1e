// A classifier that reads one token, as BERT and ViT do, needs its last block's MLP for that token alone.

#include <algorithm>
#include <functional>
#include <map>

#include <ATen/ops/dropout.h>
#include <ATen/ops/ones.h>

#include <lockstep/models/exported/operators.h>
#include <lockstep/models/rewrites/links.h>
#include <lockstep/models/rewrites/rewrites.h>

namespace lockstep::detail::exported {
namespace {

/// One index along an axis, which is counted from the end as broadcasting does.
struct Position {
  int64_t axis;
  int64_t index;
};

/// Null if the value is no tensor with that axis.
const Size* extent_of(const Operand& operand, int64_t axis, const Links& links) {
  const TensorMeta* const meta = links.tensor(operand);
  return meta != nullptr && std::ssize(meta->sizes) + axis >= 0 ? &meta->sizes[meta->sizes.size() + axis] : nullptr;
}

/// The node's constant argument "dim", counted from the end of its first input.
std::optional<int64_t> axis_of(const Node& node, const Links& links) {
  const c10::IValue& dim = node.argument("dim")->constant;
  if (!dim.isInt()) return std::nullopt;
  return dim.toInt() < 0 ? dim.toInt() : dim.toInt() - std::ssize(links.tensor(node.inputs[0])->sizes);
}

/// Whether, at export, its axes lay in memory in their own order.
bool is_row_major(const TensorMeta& meta) {
  std::vector<std::optional<int64_t>> strides;
  for (size_t axis = 0; axis < std::min(meta.sizes.size(), meta.strides.size()); ++axis) {
    if (meta.sizes[axis].example != 1) strides.push_back(meta.strides[axis].example);
  }
  return std::ranges::is_sorted(strides, std::greater());
}

/// How many of the node's first inputs it takes position by position. None if it mixes positions.
size_t positionwise_inputs(const Node& node, int64_t axis, const Links& links) {
  if (links.is_linear_layer(node)) return axis < -1 ? 1 : 0;
  if (node.is_any({"aten::layer_norm", "aten::rms_norm"})) {
    const c10::IValue& shape = node.argument("normalized_shape")->constant;
    return shape.isList() && axis < -std::ssize(shape.toListRef()) ? 1 : 0;
  }
  if (node.target == "aten.slice.Tensor") return axis_of(node, links).value_or(axis) != axis ? 1 : 0;
  // Some devices draw a mask in the order of the input's memory.
  if (node.target == "aten.dropout.default") return is_row_major(*links.tensor(node.inputs[0])) ? 1 : 0;
  if (node.is_any({"aten.to.dtype", "aten::contiguous"})) return 1;
  const bool is_pointwise = node.op->hasTag(at::Tag::pointwise) && !node.op->hasTag(at::Tag::nondeterministic_seeded) &&
                            !node.op->schema().is_mutable();
  return is_pointwise ? node.inputs.size() : 0;
}

/// Draws the mask of all `length` positions, so that this and later ones are those of the graph as written.
void keep_dropout_mask(Node& node, Position position, const Size& length) {
  node.run = [position, length](const Node& /*self*/, Stack& stack, const Call& call) {
    const at::Tensor input = stack[0].toTensor();
    std::vector<int64_t> sizes = input.sizes().vec();
    sizes.at(sizes.size() + position.axis) = length.evaluate(call.sizes).value();
    const at::Tensor mask = at::dropout(at::ones(sizes, input.options()), stack[1].toDouble(), stack[2].toBool());
    stack = {input.mul(mask.narrow(position.axis, position.index, 1).contiguous())};
  };
}

class Narrowing {
 public:
  explicit Narrowing(Graph& graph) : graph_(graph), links_(graph) {}

  /// Narrows what only the node at `place` needs, if that is a selection and it saves a linear layer's work.
  bool try_at(size_t place) {
    Node& selection = graph_.nodes[place];
    if (!links_.flow().is_plain(place) || selection.target != "aten.select.int") return false;
    const std::optional<int64_t> axis = axis_of(selection, links_);
    const c10::IValue& index = selection.argument("index")->constant;
    const Size* length = axis && *axis < 0 ? extent_of(selection.inputs[0], *axis, links_) : nullptr;
    if (length == nullptr || !index.isInt() || !length->example || !(length->is_fixed || length->expression))
      return false;
    const Lineage lineage = lineage_of(selection.inputs[0].value, *axis);
    const auto is_linear = [&](const auto& link) { return graph_.nodes[link.first].is("aten::linear"); };
    if (std::ranges::none_of(lineage, is_linear)) return false;
    narrow(lineage, {*axis, index.toInt()}, Size(*length));
    *selection.argument("index") = Operand::of(0);
    return true;
  }

  void finish() {
    std::vector<Node> nodes;
    for (size_t place = 0; place < graph_.nodes.size(); ++place) {
      for (auto [next, end] = added_before_.equal_range(place); next != end; ++next) nodes.push_back(next->second);
      nodes.push_back(std::move(graph_.nodes[place]));
    }
    graph_.nodes = std::move(nodes);
  }

 private:
  /// The places of nodes, each with those of its inputs that have the positions.
  using Lineage = std::map<size_t, std::vector<size_t>>;

  /// The nodes whose results are needed only at the position that is taken from `selected`.
  [[nodiscard]] Lineage lineage_of(ValueId selected, int64_t axis) const {
    Lineage lineage;
    std::map<size_t, int64_t> uses_by_lineage;
    const auto use = [&](ValueId id) {
      if (const std::optional<size_t> maker = links_.flow().pure_maker(id)) ++uses_by_lineage[*maker];
    };
    for (use(selected); !uses_by_lineage.empty();) {
      const auto [place, uses] = *uses_by_lineage.rbegin();
      uses_by_lineage.erase(place);
      const Node& node = graph_.nodes[place];
      if (uses < links_.flow().uses(node.outputs[0])) continue;
      // Autograd would save a view of such an input, where for all positions it may have saved a copy.
      if (links_.flow().is_input_written_from(place, node)) continue;
      for (size_t input = 0; input < positionwise_inputs(node, axis, links_); ++input) {
        const Size* extent = extent_of(node.inputs[input], axis, links_);
        if (extent == nullptr || (extent->is_fixed && extent->example == 1)) continue;  // It is broadcast.
        lineage[place].push_back(input);
        use(node.inputs[input].value);
      }
    }
    return lineage;
  }

  void narrow(const Lineage& lineage, Position position, const Size& length) {
    for (const auto& [place, inputs] : lineage) {
      Node& node = graph_.nodes[place];
      for (const size_t input : inputs) {
        const std::optional<size_t> maker = links_.flow().pure_maker(node.inputs[input].value);
        if (!maker || !lineage.contains(*maker))
          node.inputs[input] = narrowed_before(place, node.inputs[input], position);
      }
      if (node.is("aten::dropout") && !node.argument("train")->is(false)) keep_dropout_mask(node, position, length);
    }
  }

  Operand narrowed_before(size_t place, const Operand& whole, Position position) {
    const Node& user = graph_.nodes[place];
    Node node{"aten.narrow.default", user.origin, user.block};
    bind_operator(node, node.target,
                  {{"self", whole},
                   {"dim", Operand::of(position.axis)},
                   {"start", Operand::of(position.index)},
                   {"length", Operand::of(1)}},
                  graph_);
    node.outputs = {graph_.add_value({"a position"})};
    return Operand::of_value(added_before_.emplace(place, std::move(node))->second.outputs[0]);
  }

  Graph& graph_;
  Links links_;
  std::multimap<size_t, Node> added_before_;
};

}  // namespace

int64_t skip_unused_positions(Graph& graph) {
  const auto names_strides = [](const Node& node) { return node.target.find("stride") != std::string::npos; };
  if (std::ranges::any_of(graph.nodes, names_strides)) return 0;
  Narrowing narrowing(graph);
  int64_t count = 0;
  for (size_t place = 0; place < graph.nodes.size(); ++place) count += narrowing.try_at(place) ? 1 : 0;
  narrowing.finish();
  return count;
}

}  // namespace lockstep::detail::exported
