// The plain Python functions that export leaves in a graph.

#include <algorithm>
#include <array>

#include <lockstep/models/exported/operators.h>
#include <lockstep/torch_internals/vmap.h>

namespace lockstep::detail::exported {
namespace {

struct VmapPart {
  std::string_view name;
  size_t operands;
  c10::IValue (*apply)(const Stack&);
};

constexpr auto kVmapParts = std::to_array<VmapPart>({
    {"lazy_load_decompositions", 0, [](const Stack&) { return c10::IValue(); }},
    {"_vmap_increment_nesting", 2,
     [](const Stack& x) { return c10::IValue(enter_vmap(x[0].toInt(), x[1].toStringRef())); }},
    {"_vmap_decrement_nesting", 0, [](const Stack&) { return c10::IValue(leave_vmap()); }},
    {"_add_batch_dim", 3,
     [](const Stack& x) { return c10::IValue(hide_dimension(x[0].toTensor(), x[1].toInt(), x[2].toInt())); }},
    {"_remove_batch_dim", 4,
     [](const Stack& x) {
       return c10::IValue(show_dimension(x[0].toTensor(), x[1].toInt(), x[2].toInt(), x[3].toInt()));
     }},
});

}  // namespace

void bind_function(Node& node, const std::vector<NamedOperand>& arguments) {
  for (const NamedOperand& argument : arguments) node.inputs.push_back(argument.operand);
  const size_t dot = node.target.rfind('.');
  const std::string library = node.target.substr(0, dot);
  const std::string name = node.target.substr(dot + 1);

  const Arithmetic* arithmetic = find_arithmetic(name);
  const auto* part = std::ranges::find(kVmapParts, name, &VmapPart::name);
  if ((library == "_operator" || library == "math" || library == "torch") && arithmetic != nullptr &&
      arithmetic->operands == arguments.size()) {
    node.run = [arithmetic](const Node&, Stack& stack, const Call&) {
      c10::SmallVector<c10::Scalar, 3> numbers;
      for (const c10::IValue& number : stack) numbers.push_back(number.toScalar());
      stack = {arithmetic->apply({numbers.data(), numbers.size()})};
    };
  } else if (library == "torch._functorch.predispatch" && part != kVmapParts.end() &&
             part->operands == arguments.size()) {
    node.run = [part](const Node&, Stack& stack, const Call&) { stack = {part->apply(stack)}; };
  } else {
    throw Unsupported("the Python function ", quote(node.target), " has no counterpart in C++");
  }
}

}  // namespace lockstep::detail::exported
