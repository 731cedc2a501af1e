#include <lockstep/models/rewrites/chains.h>

#include <algorithm>
#include <memory>
#include <set>

#include <lockstep/models/exported/interpreter.h>

namespace lockstep::detail::exported {
namespace {

void add_links(size_t place, const Chain& chain, const Graph& graph, const Dataflow& flow, std::set<size_t>& places) {
  places.insert(place);
  for (const Operand& input : graph.nodes[place].inputs) {
    input.for_each_value([&](ValueId id) {
      if (std::ranges::count(chain.inputs, id) == 0) add_links(flow.maker(id).value(), chain, graph, flow, places);
    });
  }
}

Node node_for_chain(const std::string& name, const Chain& chain, std::vector<Node> nodes) {
  Node node{
      .target = name, .origin = nodes.back().origin, .block = nodes.back().block, .outputs = nodes.back().outputs};
  for (const ValueId id : chain.inputs) node.inputs.push_back(Operand::of_value(id));
  // A backward pass may need it after the model has gone.
  const auto graph = std::make_shared<const Graph>(graph_of(std::move(nodes), chain.inputs, node.outputs));
  const TensorFunction written = [graph](at::TensorList inputs) {
    return run_graph(*graph, Stack(inputs.begin(), inputs.end()), {inputs[0].device(), {}, {}, {}}).front().toTensor();
  };
  node.run = [fused = chain.fused, written](const Node&, Stack& stack, const Call&) {
    std::vector<at::Tensor> inputs;
    for (const c10::IValue& input : stack) inputs.push_back(input.toTensor());
    stack = {fused(inputs, written)};
  };
  return node;
}

}  // namespace

int64_t fuse_chains(Graph& graph, const std::string& name,
                    std::optional<Chain> (*ending_at)(const Node& last, const Links& links)) {
  const Links links(graph);
  const Dataflow& flow = links.flow();
  std::set<size_t> replaced;
  int64_t count = 0;
  for (size_t last = graph.nodes.size(); last-- > 0;) {
    if (!flow.is_plain(last) || replaced.contains(last)) continue;
    const std::optional<Chain> chain = ending_at(graph.nodes[last], links);
    if (!chain) continue;
    std::set<size_t> places;
    add_links(last, *chain, graph, flow, places);
    if (std::ranges::any_of(chain->inputs, [&](ValueId id) { return flow.is_written_from(*places.begin(), id); }))
      continue;
    std::vector<Node> nodes;
    nodes.reserve(places.size());
    for (const size_t place : places) nodes.push_back(graph.nodes[place]);
    graph.nodes[last] = node_for_chain(name, *chain, std::move(nodes));
    replaced.merge(places);
    ++count;
  }
  remove_unused(graph, replaced);
  return count;
}

}  // namespace lockstep::detail::exported
