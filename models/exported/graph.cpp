#include <lockstep/models/exported/graph.h>

#include <algorithm>
#include <utility>

#include <lockstep/core/text.h>

namespace lockstep::detail::exported {

void Operand::for_each_value(const std::function<void(ValueId)>& visit) const {
  if (value != kNoValue) visit(value);
  for (const Operand& element : elements) element.for_each_value(visit);
}

bool Node::is_any(std::initializer_list<std::string_view> names) const {
  return std::ranges::any_of(names, [&](std::string_view name) { return is(name); });
}

const Operand* Node::argument(std::string_view name) const {
  const std::optional<int> place = op ? op->schema().argumentIndexWithName(name) : std::nullopt;
  return place ? &inputs[*place] : nullptr;
}

Operand* Node::argument(std::string_view name) {
  return const_cast<Operand*>(std::as_const(*this).argument(name));
}

std::string Node::describe() const {
  return origin.empty() ? printable(target) : concat(printable(target), " (", printable(origin), ')');
}

ValueId Graph::add_value(Value value) {
  values.push_back(std::move(value));
  return values.size() - 1;
}

void Graph::for_each_node(const std::function<void(Node&)>& visit) {
  for (Node& node : nodes) {
    visit(node);
    for (Graph& subgraph : node.subgraphs) subgraph.for_each_node(visit);
  }
}

}  // namespace lockstep::detail::exported
