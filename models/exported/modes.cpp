#include <lockstep/models/exported/modes.h>

#include <algorithm>
#include <set>

#include <lockstep/core/error.h>
#include <lockstep/models/exported/aliases.h>
#include <lockstep/models/exported/operators.h>

namespace lockstep::detail::exported {
namespace {

bool is_batch_norm(const Node& node) {
  return node.op && node.op->schema().name().starts_with("aten::") &&
         node.op->schema().name().find("batch_norm") != std::string::npos;
}

bool uses_batch_statistics(const Node& node) {
  const Operand* flag = node.argument("training");
  return is_batch_norm(node) && (flag == nullptr ? node.target.find("_no_") == std::string::npos : !flag->is(false));
}

/// The argument that says whether the node trains. A norm without running statistics does the same in both modes.
Operand* mode_flag(Node& node) {
  if (!node.op) return nullptr;
  const Operand* running = node.argument("running_mean");
  if (node.op->schema().name().find("norm") != std::string::npos && (running == nullptr || running->is_none()))
    return nullptr;
  for (const char* name : {"train", "training", "use_input_stats"}) {
    Operand* flag = node.argument(name);
    if (flag != nullptr && flag->constant.isBool()) return flag;
  }
  return nullptr;
}

bool is_positive(const Operand* rate) {
  return rate != nullptr && rate->constant.isDouble() && rate->constant.toDouble() > 0;
}

/// Whether the graph has dropouts that are switched off, and nothing that is switched on.
bool is_for_evaluation(Graph& graph) {
  bool any_on = false;
  bool dropout_off = false;
  graph.for_each_node([&](Node& node) {
    const Operand* flag = mode_flag(node);
    any_on = any_on || (flag != nullptr && flag->is(true)) || is_positive(node.argument("dropout_p"));
    dropout_off = dropout_off || (flag != nullptr && flag->is(false) && node.argument("train") != nullptr);
  });
  return dropout_off && !any_on;
}

/// Removes what is left of the batch norms' updates once they are off: the count of batches, and in a functional graph
/// the writing back of their statistics.
void remove_updates(Program& program) {
  Graph& graph = program.graph;
  std::set<ValueId> counters;
  for (const HeldInput& held : program.held) {
    if (held.name.ends_with("num_batches_tracked")) counters.insert(graph.inputs[held.place]);
  }
  std::set<ValueId> unchanged;
  for (Node& node : graph.nodes) {
    if (is_batch_norm(node) && !uses_batch_statistics(node) && !node.outputs.empty())
      unchanged.insert(node.outputs.begin() + 1, node.outputs.end());
    if (!node.is("aten::add_") && !node.is("aten::copy_")) continue;
    const ValueId source = node.inputs[1].value;
    if (!counters.contains(node.inputs[0].value) && (source == kNoValue || !unchanged.contains(source))) continue;
    node.run = nullptr;
    node.target = "aten.alias.default";
    bind_operator(node, node.target, {{"self", node.inputs[0]}}, graph);
  }
}

/// The first held tensor that the graph writes to.
const HeldInput* find_written(const Program& program) {
  const Aliases aliases(program.graph);
  const auto found = std::ranges::find_if(program.held, [&](const HeldInput& held) {
    const ValueId id = program.graph.inputs[held.place];
    return id != kNoValue && aliases.last_write(id);
  });
  return found == program.held.end() ? nullptr : &*found;
}

[[noreturn]] void fail_on_single_value(const Node& node) {
  fail("the batch norm ", node.describe(), " would have one value for each channel, from a share of one row. Choose ",
       "a batch size and drop_last that leave each rank 2 rows, or set the model's batch_norm to Synchronized or "
       "Frozen");
}

void run_batch_norm(const Node& node, Stack& stack, const Call& call) {
  const at::Tensor input = stack[0].toTensor();
  if (!call.batch_norm) {
    // Python checks this. The operator would make the running variance NaN.
    if (input.dim() > 1 && input.numel() == input.size(1)) fail_on_single_value(node);
    return node.op->callBoxed(stack);
  }
  const auto argument = [&](const char* name) -> const c10::IValue& {
    return stack[node.op->schema().argumentIndexWithName(name).value()];
  };
  const auto tensor = [&](const char* name) { return argument(name).toOptional<at::Tensor>().value_or(at::Tensor()); };
  stack = {call.batch_norm(input, {tensor("weight"), tensor("bias"), tensor("running_mean"), tensor("running_var")},
                           argument("momentum").toDouble(), argument("eps").toDouble())};
}

}  // namespace

std::string find_part_in_evaluation(Program& program, bool batch_norms_are_frozen) {
  const auto is_off = [&](Node& node) {
    if (is_batch_norm(node)) return !batch_norms_are_frozen && !uses_batch_statistics(node);
    const Operand* flag = mode_flag(node);
    const bool is_dropout = node.argument("train") != nullptr;
    return flag != nullptr && flag->is(false) &&
           (!is_dropout || is_positive(node.argument("p")) || is_positive(node.argument("dropout")));
  };
  std::string part;
  program.graph.for_each_node([&](Node& node) {
    if (part.empty() && is_off(node)) part = node.describe();
  });
  return part;
}

std::string switch_to_evaluation(Program& program) {
  if (is_for_evaluation(program.graph)) return "";
  std::string obstacle;
  program.graph.for_each_node([&](Node& node) {
    Operand* rate = node.argument("dropout_p");
    Operand* flag = mode_flag(node);
    if (rate != nullptr) *rate = Operand::of(0.0);
    if (flag != nullptr) *flag = Operand::of(false);
    if (rate == nullptr && flag == nullptr && node.op && node.op->hasTag(at::Tag::nondeterministic_seeded))
      obstacle = "draws random numbers in " + node.describe();
  });
  remove_updates(program);
  const HeldInput* written = find_written(program);
  return obstacle.empty() && written != nullptr ? "updates " + quote(written->name) : obstacle;
}

void freeze_batch_norms(Program& program) {
  program.graph.for_each_node([](Node& node) {
    if (!uses_batch_statistics(node)) return;
    Operand* flag = mode_flag(node);
    if (flag == nullptr)
      fail("the batch norm ", node.describe(), " cannot be frozen: it has no running statistics to use");
    *flag = Operand::of(false);
  });
  remove_updates(program);
}

bool route_batch_norms(Program& program, bool must_synchronize) {
  bool found = false;
  program.graph.for_each_node([&](Node& node) {
    if (!uses_batch_statistics(node)) return;
    if (must_synchronize && !node.is("aten::batch_norm"))
      fail("the batch norm ", node.describe(), " cannot be synchronised. Export without run_decompositions()");
    node.run = run_batch_norm;
    found = true;
  });
  return found;
}

void check_batch_norm_sizes(const Graph& graph, const Sizes& sizes) {
  for (const Node& node : graph.nodes) {
    for (const Graph& subgraph : node.subgraphs) check_batch_norm_sizes(subgraph, sizes);
    if (!uses_batch_statistics(node) || node.inputs[0].value == kNoValue) continue;
    std::vector<Size> extents = graph.values[node.inputs[0].value].meta.sizes;
    if (extents.size() < 2) continue;
    extents.erase(extents.begin() + 1);
    if (std::ranges::all_of(extents, [&](const Size& size) { return size.evaluate(sizes) == 1; }))
      fail_on_single_value(node);
  }
}

}  // namespace lockstep::detail::exported
