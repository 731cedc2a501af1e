#include <lockstep/models/exported/loss_rule.h>

#include <algorithm>
#include <array>
#include <ranges>

#include <ATen/ScalarOps.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>

#include <lockstep/core/text.h>
#include <lockstep/models/exported/aliases.h>
#include <lockstep/models/exported/interpreter.h>
#include <lockstep/models/exported/loss_totals.h>
#include <lockstep/models/exported/row_sizes.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail::exported {
namespace {

constexpr std::string_view kNotesCounts = "a note of the loss's counts";

at::Tensor count_targets(const at::Tensor& all, const c10::IValue& class_weights, int64_t ignored) {
  const at::Tensor targets = all.flatten();
  const at::Tensor is_ignored = targets.eq(ignored);
  if (class_weights.isNone()) return is_ignored.logical_not().sum();
  const at::Tensor weights =
      class_weights.toTensor().detach().index_select(0, targets.to(at::kLong).masked_fill(is_ignored, 0));
  return weights.masked_fill(is_ignored, 0).sum(at::kDouble);
}

/// A tensor, or a number if the host knows it. `stack` has the count's inputs.
c10::IValue count_value(const MeanCount& count, const Stack& stack, Sizes sizes) {
  using enum MeanCount::Kind;
  if (count.kind == Targets) return count_targets(stack[0].toTensor(), stack[1], stack[2].toInt());
  if (count.kind == AsRun) return stack[0].toTensor().numel();
  if (count.kind == Divisor) return stack[0].toTensor().detach();
  int64_t elements = 1;
  for (const Size& size : count.sizes) {
    if (count.kind == Selected && size.expression) sizes.emplace(size.expression->variables().at(0), 1);
    elements *= size.evaluate(sizes).value();
  }
  return count.kind == Selected ? c10::IValue(stack[0].toTensor().sum().mul(elements)) : c10::IValue(elements);
}

at::Tensor as_doubles(const c10::IValue& value, c10::Device device) {
  const auto doubles = at::device(device).dtype(at::kDouble);
  return value.isTensor() ? value.toTensor().to(doubles) : at::scalar_tensor(value.toScalar(), doubles);
}

/// For the arguments `value, count`, where a sum has no count. A mean of nothing is NaN, and its sum is 0.
at::Tensor sum_behind(const Stack& stack, c10::Device device) {
  at::Tensor value = as_doubles(stack[0], device);
  if (stack[1].isNone()) return value;
  const at::Tensor count = as_doubles(stack[1], device);
  return value.masked_fill(count.eq(0), 0).mul(count);
}

/// Where all of a share's classes have a weight of 0, LibTorch's mean has a gradient of NaN.
void take_safe_weighted_mean(const Node& node, Stack& stack, const Call& /*call*/) {
  const auto given = [&](const char* name) -> c10::IValue& {
    return stack[node.op->schema().argumentIndexWithName(name).value()];
  };
  const at::Tensor count = count_targets(given("target").toTensor(), given("weight"), given("ignore_index").toInt());
  given("reduction") = int64_t{at::Reduction::Sum};
  node.op->callBoxed(stack);
  const at::Tensor sum = stack[0].toTensor();
  stack[0] = sum.div(count.masked_fill(count.eq(0), 1)).to(sum.scalar_type());
}

Operand append_node(Graph& graph, Node node, TensorMeta meta = {}) {
  node.outputs = {graph.add_value({.name = node.target, .meta = std::move(meta)})};
  return Operand::of_value(graph.nodes.emplace_back(std::move(node)).outputs[0]);
}

/// None for a sum.
Operand append_count(Graph& graph, const RowTotal& total) {
  if (!total.count) return {};
  const auto run = [count = *total.count](const Node&, Stack& stack, const Call& call) {
    stack = {count_value(count, stack, call.sizes)};
  };
  return append_node(graph, {.target = "the count of a mean", .run = run, .inputs = total.count->inputs});
}

/// For a total of `node`: appends to `graph` what comes before that node, and to `after` what follows it.
using AddForTotal = std::function<void(Graph& graph, Node& node, const RowTotal& total, std::vector<Node>& after)>;

/// A copy of `source`, with what `add` makes for each of the `totals` around its node.
Graph copy_with(const Graph& source, std::span<const RowTotal> totals, const AddForTotal& add) {
  Graph graph{.values = source.values, .inputs = source.inputs, .outputs = source.outputs};
  for (const Node& original : source.nodes) {
    Node node = original;
    if (is_plain_block(node)) node.subgraphs[0] = copy_with(original.subgraphs[0], totals, add);
    std::vector<Node> after;
    for (const RowTotal& total : totals) {
      if (total.node == &original) add(graph, node, total, after);
    }
    graph.nodes.push_back(std::move(node));
    std::ranges::move(after, std::back_inserter(graph.nodes));
  }
  return graph;
}

void add_note_of_weight(Graph& graph, Node& /*node*/, const RowTotal& total, std::vector<Node>& after) {
  const auto run = [](const Node&, Stack& stack, const Call& call) {
    call.counts->noted = {stack[0].isTensor() ? stack[0].toTensor() : c10::scalar_to_tensor(stack[0].toScalar())};
    stack.clear();
  };
  after.push_back({.target = "a note of the loss's weight", .run = run, .inputs = {append_count(graph, total)}});
}

/// Notes a mean's count, and then the sum if that is early.
void add_note_of_counts(Graph& graph, Node& node, const RowTotal& total, std::vector<Node>& after) {
  Operand value;
  if (total.is_early)
    value = Operand::of_value(total.size_input ? node.inputs[*total.size_input].value : node.outputs[0]);
  const auto run = [](const Node&, Stack& stack, const Call& call) {
    if (!stack[1].isNone()) call.counts->noted.push_back(as_doubles(stack[1], call.device).flatten());
    if (!stack[0].isNone()) call.counts->noted.push_back(sum_behind(stack, call.device).flatten());
    stack.clear();
  };
  after.push_back({.target = std::string(kNotesCounts), .run = run, .inputs = {value, append_count(graph, total)}});
}

/// Replaces a total with the step's, or with the share's estimate of it. Its counts start at `offset`.
void add_step_total(Graph& graph, Node& node, const RowTotal& total, std::vector<Node>& after, int64_t offset) {
  const auto run = [offset, is_early = total.is_early](const Node&, Stack& stack, const Call& call) {
    const at::Tensor own = stack[0].isTensor() ? stack[0].toTensor() : wrapped_number(stack[0].toScalar());
    const at::Tensor& totals = call.counts->totals;
    if (!totals.defined()) {
      stack = {own};
      return;
    }
    const bool is_mean = !stack[1].isNone();
    at::Tensor whole = is_early ? totals.narrow(0, offset + (is_mean ? 1 : 0), own.numel()).view(own.sizes())
                                : sum_behind(stack, call.device).mul(call.counts->scale);
    if (is_mean) whole = whole.div(totals[offset]);
    const at::ScalarType type = is_early || own.is_floating_point() ? own.scalar_type() : at::kFloat;
    stack = {whole.to(type, /*non_blocking=*/false, /*copy=*/true)};
  };
  Node replacing{.target = "the step's total", .origin = node.origin, .run = run};
  if (total.size_input) {
    Operand& size = node.inputs[*total.size_input];
    replacing.inputs = {Operand::of_value(size.value), {}};
    size = append_node(graph, std::move(replacing));
    return;
  }
  if (total.count && total.count->kind == MeanCount::Kind::Targets && !total.count->inputs[1].is_none() &&
      !total.is_early) {
    node.run = take_safe_weighted_mean;
  }
  const Operand count = append_count(graph, total);
  replacing.outputs = {node.outputs[0]};
  node.outputs[0] = graph.add_value(graph.values[node.outputs[0]]);
  replacing.inputs = {Operand::of_value(node.outputs[0]), count};
  after.push_back(std::move(replacing));
}

/// A tensor of those sizes, for a node that takes no more of it.
Operand append_stand_in(Graph& graph, const TensorMeta& meta) {
  const auto run = [meta](const Node&, Stack& stack, const Call& call) {
    std::vector<int64_t> sizes;
    sizes.reserve(meta.sizes.size());
    for (const Size& size : meta.sizes) sizes.push_back(size.evaluate(call.sizes).value());
    stack = {at::zeros({}, at::device(call.device).dtype(meta.type)).expand(sizes)};
  };
  return append_node(graph, {.target = "a stand-in", .run = run}, meta);
}

/// Keeps only the nodes on which the notes of counts and the `wanted` values depend. Returns which values they read.
std::vector<bool> keep_counting(Graph& graph, const RowSizes& sizes, const std::vector<ValueId>& wanted) {
  const Aliases aliases(graph);
  std::vector<bool> is_read(graph.values.size());
  std::vector<bool> is_memory_read(graph.values.size());
  const auto read = [&](ValueId id) {
    if (id != kNoValue) is_read[id] = is_memory_read[aliases.root_of(id)] = true;
  };
  const auto has_read_memory = [&](const Operand& input) {
    bool found = false;
    input.for_each_value([&](ValueId id) { found = found || is_memory_read[aliases.root_of(id)]; });
    return found;
  };
  std::ranges::for_each(wanted, read);

  std::vector<Node> all = std::exchange(graph.nodes, {});
  for (Node& node : std::views::reverse(all)) {
    const auto gives_read = [&](size_t place) {
      return node.outputs[place] != kNoValue && is_read[node.outputs[place]];
    };
    if (is_plain_block(node)) {
      Graph& body = node.subgraphs[0];
      const auto given = std::span(node.inputs).last(body.inputs.size());
      std::vector<ValueId> inner;
      for (size_t place = 0; place < std::min(node.outputs.size(), body.outputs.size()); ++place) {
        if (gives_read(place)) inner.push_back(body.outputs[place].value);
      }
      for (size_t place = 0; place < given.size(); ++place) {
        if (has_read_memory(given[place])) inner.push_back(body.inputs[place]);
      }
      const std::vector<bool> is_read_within = keep_counting(body, sizes, inner);
      for (size_t place = 0; place < given.size(); ++place) {
        if (body.inputs[place] != kNoValue && is_read_within[body.inputs[place]]) read(given[place].value);
      }
      graph.nodes.push_back(std::move(node));
      continue;
    }
    const auto inputs = std::views::iota(size_t{0}, node.inputs.size());
    const auto changes_read = [&](size_t place) {
      return writes_to(node, place) && has_read_memory(node.inputs[place]);
    };
    if (node.target != kNotesCounts && std::ranges::none_of(inputs, changes_read) &&
        std::ranges::none_of(std::views::iota(size_t{0}, node.outputs.size()), gives_read)) {
      continue;
    }
    const size_t kept = graph.nodes.size();
    graph.nodes.push_back(node);
    for (const size_t place : inputs) {
      const ValueId id = node.inputs[place].value;
      if (id != kNoValue && reads_only_shape(node, place) && sizes.are_known(graph.values[id].meta)) {
        Operand stand_in = append_stand_in(graph, TensorMeta(graph.values[id].meta));
        graph.nodes[kept].inputs[place] = std::move(stand_in);
      } else {
        node.inputs[place].for_each_value(read);
      }
    }
  }
  std::ranges::reverse(graph.nodes);
  return is_read;
}

void count_before_running(Program& program, std::span<const RowTotal> totals) {
  LossRule& rule = program.loss_rule;
  std::vector<int64_t> offsets;
  for (const RowTotal& total : totals) {
    offsets.push_back(rule.counts);
    rule.counts += (total.count ? 1 : 0) + (total.is_early ? total.elements : 0);
  }
  ++rule.counts;  // The rows, which are all that a sum needs.

  rule.counting = copy_with(program.graph, totals, add_note_of_counts);
  rule.counting.outputs.clear();
  keep_counting(rule.counting, RowSizes(program.check), {});
  make_portable(rule.counting);
  plan_lifetimes(rule.counting);
  const Aliases aliases(rule.counting);
  rule.counting_writes_to_inputs = std::ranges::any_of(program.check.inputs(), [&](const UserInput& input) {
    return aliases.last_write(rule.counting.inputs[input.place]).has_value();
  });

  program.graph = copy_with(program.graph, totals, [&](Graph& graph, Node& node, const RowTotal& total, auto& after) {
    add_step_total(graph, node, total, after, offsets[&total - totals.data()]);
  });
}

}  // namespace

void choose_loss_rule(Program& program, bool counts_by_rows) {
  if (!program.loss) return;
  LossRule& rule = program.loss_rule;
  rule.description = "counts by rows";
  if (counts_by_rows) return;
  const std::vector<std::string> outputs = program.results.leaf_paths();
  if (const auto weight = std::ranges::find(outputs, kLossWeightName); weight != outputs.end()) {
    rule.weight_output = weight - outputs.begin();
    rule.description = concat("counts by the output ", quote(kLossWeightName));
    return;
  }

  const auto [totals, obstacle] = find_loss_totals(program);
  const auto late = std::ranges::find_if(totals, [](const RowTotal& it) { return it.count && !it.count->is_early; });
  if (totals.size() == 1 && totals[0].count && !totals[0].is_early) {
    constexpr std::array kCounted{"the targets that are not ignored", "its elements",
                                  "the elements that its mask selects", "its elements", "the sum of its mask"};
    rule.description = concat("is one mean, ", totals[0].node->describe(), ", and counts by ",
                              kCounted.at(static_cast<size_t>(totals[0].count->kind)));
    program.graph = copy_with(program.graph, totals, add_note_of_weight);
  } else if (late != totals.end()) {
    rule.obstacle =
        late->node->describe() + " is not its only term, and has a count that is known only once the model has run";
  } else if (!totals.empty()) {
    rule.description = concat("adds up over the rows in ", totals.size(), totals.size() == 1 ? " place" : " places",
                              ", so a step is counted on all ranks before it runs");
    count_before_running(program, totals);
  } else {
    rule.obstacle = obstacle;
  }
  if (!rule.obstacle.empty()) rule.description = "is refused where a batch is divided, since " + rule.obstacle;
}

}  // namespace lockstep::detail::exported
