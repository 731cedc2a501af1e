// Control flow, and the blocks of `no_grad` and `autocast`. They exist only in Python, so the dispatcher has none.

#include <algorithm>
#include <array>

#include <ATen/autocast_mode.h>
#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>

#include <lockstep/core/autocast.h>
#include <lockstep/models/exported/interpreter.h>
#include <lockstep/models/exported/operators.h>

namespace lockstep::detail::exported {
namespace {

/// A node's arguments, with lists spread out, and where each that the file gives starts among them.
struct Arguments {
  const Stack& stack;
  const std::vector<int64_t>& starts;

  [[nodiscard]] Stack::const_iterator start_of(size_t place) const {
    return place < starts.size() ? stack.begin() + starts[place] : stack.end();
  }
  [[nodiscard]] Stack only(size_t place) const { return {start_of(place), start_of(place + 1)}; }
  [[nodiscard]] Stack from(size_t place) const { return {start_of(place), stack.end()}; }
};

Stack joined(Stack first, const Stack& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

bool is_true(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor().item().toBool() : value.toScalar().toBool();
}

Stack with_grad_mode(const Node& node, const Arguments& x, const Call& call) {
  const c10::AutoGradMode mode(is_true(x.stack.at(0)));
  return run_graph(node.subgraphs[0], x.from(1), call);
}

/// The arguments begin with those of `torch.autocast`: the device, the type, `enabled` and `cache_enabled`.
Stack with_autocast(const Node& node, const Arguments& x, const Call& call) {
  const c10::Device device = x.stack.at(0).toDevice();
  const c10::ScalarType type =
      x.stack.at(1).isNone() ? at::autocast::get_autocast_dtype(device.type()) : x.stack[1].toScalarType();
  Precision precision = Precision::Float32;
  if (is_true(x.stack.at(2)) && type != at::kFloat)
    precision = type == at::kHalf ? Precision::Float16 : Precision::BFloat16;
  const Autocast autocast(device, precision);
  return run_graph(node.subgraphs[0], x.from(4), call);
}

Stack either_branch(const Node& node, const Arguments& x, const Call& call) {
  return run_graph(node.subgraphs[is_true(x.stack.at(0)) ? 0 : 1], x.from(1), call);
}

Stack while_loop(const Node& node, const Arguments& x, const Call& call) {
  Stack carried = x.only(0);
  const Stack others = x.from(1);
  while (is_true(run_graph(node.subgraphs[0], joined(carried, others), call).at(0)))
    carried = run_graph(node.subgraphs[1], joined(carried, others), call);
  return carried;
}

/// Calls `step` on each row of `tensors`, and stacks each of its results.
Stack by_rows(const Node& node, const Stack& tensors, const std::function<Stack(const Stack&)>& step) {
  const int64_t rows = tensors.at(0).toTensor().size(0);
  TORCH_CHECK(rows > 0, node.target, " needs at least one row");
  std::vector<std::vector<at::Tensor>> unbound;
  for (const c10::IValue& tensor : tensors) unbound.push_back(tensor.toTensor().unbind());
  std::vector<std::vector<at::Tensor>> columns;
  for (int64_t index = 0; index < rows; ++index) {
    Stack row;
    for (const std::vector<at::Tensor>& each : unbound) row.emplace_back(each.at(index));
    const Stack results = step(row);
    columns.resize(results.size());
    for (size_t place = 0; place < results.size(); ++place) columns[place].push_back(results[place].toTensor());
  }
  Stack stacked;
  for (const std::vector<at::Tensor>& column : columns) stacked.emplace_back(at::stack(column));
  return stacked;
}

Stack map_rows(const Node& node, const Arguments& x, const Call& call) {
  return by_rows(node, x.only(0),
                 [&](const Stack& row) { return run_graph(node.subgraphs[0], joined(row, x.from(1)), call); });
}

Stack scan_rows(const Node& node, const Arguments& x, const Call& call) {
  Stack carried = x.only(0);
  const Stack stacked = by_rows(node, x.only(1), [&](const Stack& row) {
    const Stack results = run_graph(node.subgraphs[0], joined(joined(carried, row), x.from(2)), call);
    for (size_t place = 0; place < carried.size(); ++place) carried[place] = results.at(place);
    return Stack(results.begin() + std::ssize(carried), results.end());
  });
  return joined(carried, stacked);
}

Stack accumulate_rows(const Node& node, const Arguments& x, const Call& call) {
  Stack total;
  return by_rows(node, x.only(0), [&](const Stack& row) {
    return total = total.empty() ? row : run_graph(node.subgraphs[0], joined(joined(total, row), x.from(1)), call);
  });
}

Stack plain_call(const Node& node, const Arguments& x, const Call& call) {
  return run_graph(node.subgraphs[0], x.from(0), call);
}

struct HigherOrder {
  std::string_view name;
  size_t subgraphs;
  Stack (*run)(const Node&, const Arguments&, const Call&);
};

constexpr auto kHigherOrder = std::to_array<HigherOrder>({
    {"wrap_with_set_grad_enabled", 1, with_grad_mode},
    {"wrap_with_autocast", 1, with_autocast},
    {"cond", 2, either_branch},
    {"while_loop", 2, while_loop},
    {"map_impl", 1, map_rows},
    {"scan", 1, scan_rows},
    {"associative_scan", 1, accumulate_rows},
    {"hints_wrapper", 1, plain_call},
});

/// Binds the operator that `arguments[place]` names, to the arguments from `first` on.
void bind_inner_operator(Node& node, const std::vector<NamedOperand>& arguments, size_t place, size_t first,
                         const Graph& graph) {
  constexpr std::string_view kPrefix = "torch.ops.";
  const std::string& inner = arguments.at(place).operand.constant.toStringRef();
  if (arguments.size() < first || !inner.starts_with(kPrefix))
    fail("it is damaged: ", node.describe(), " has no operator");
  bind_operator(node, inner.substr(kPrefix.size()), {arguments.begin() + static_cast<int64_t>(first), arguments.end()},
                graph);
}

/// `out_dtype(operator, type, arguments...)` computes in at least that type.
void bind_out_dtype(Node& node, const std::vector<NamedOperand>& arguments, const Graph& graph) {
  bind_inner_operator(node, arguments, 0, 2, graph);
  const int64_t code = arguments[1].operand.constant.toInt();
  if (code < 0 || code >= c10::NumScalarTypes) fail("it is damaged: ", node.describe(), " has no type");
  node.run = [type = static_cast<c10::ScalarType>(code)](const Node& self, Stack& stack, const Call&) {
    for (c10::IValue& each : stack) {
      if (each.isTensor()) each = each.toTensor().to(c10::promoteTypes(each.toTensor().scalar_type(), type));
    }
    self.op->callBoxed(stack);
    stack.at(0) = stack.at(0).toTensor().to(type);
  };
}

}  // namespace

void bind_higher_order(Node& node, const std::vector<NamedOperand>& arguments, const Graph& graph) {
  const std::string name = node.target.substr(node.target.rfind('.') + 1);
  if (name == "out_dtype") return bind_out_dtype(node, arguments, graph);
  if (name == "with_effects" && !node.outputs.empty()) {
    // Its token only keeps nodes in order, as they are anyway.
    node.outputs.erase(node.outputs.begin());
    return bind_inner_operator(node, arguments, 1, 2, graph);
  }

  const auto* known = std::ranges::find(kHigherOrder, name, &HigherOrder::name);
  if (known == kHigherOrder.end() || known->subgraphs != node.subgraphs.size()) {
    throw Unsupported(quote(node.target), " exists only in Python",
                      name.starts_with("auto_functionalized") ? ". Export without run_decompositions()" : "");
  }
  std::vector<int64_t> starts;
  for (const auto& [keyword, operand] : arguments) {
    if (!keyword.empty()) continue;  // Hints for a compiler.
    const std::vector<Operand> spread = operand.kind == Operand::Kind::List ? operand.elements : std::vector{operand};
    starts.push_back(std::ssize(node.inputs));
    node.inputs.insert(node.inputs.end(), spread.begin(), spread.end());
  }
  node.run = [known, starts](const Node& self, Stack& stack, const Call& call) {
    stack = known->run(self, {stack, starts}, call);
  };
}

}  // namespace lockstep::detail::exported
