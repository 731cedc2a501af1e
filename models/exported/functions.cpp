// The plain Python functions that export leaves in a graph.

#include <algorithm>
#include <array>

#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DynamicLayer.h>

#include <lockstep/models/exported/operators.h>

namespace lockstep::detail::exported {
namespace {

namespace functorch = at::functorch;

c10::IValue enter_vmap(const Stack& x) {
  const std::string& randomness = x[1].toStringRef();
  using enum functorch::RandomnessType;
  return functorch::initAndPushDynamicLayer(
      functorch::TransformType::Vmap, c10::SymInt(x[0].toInt()),
      randomness == "same" ? Same : (randomness == "different" ? Different : Error));
}

c10::IValue leave_vmap(const Stack& /*x*/) {
  return functorch::popDynamicLayerAndDeleteMetadata().layerId();
}

c10::IValue hide_dimension(const Stack& x) {
  return functorch::addBatchDim(x[0].toTensor(), x[1].toInt(), x[2].toInt());
}

/// The arguments are a tensor, vmap's level, its size, and the place for the dimension.
c10::IValue show_dimension(const Stack& x) {
  const at::Tensor& tensor = x[0].toTensor();
  const functorch::BatchedTensorImpl* batched = functorch::maybeGetBatchedImpl(tensor);
  if (batched != nullptr && batched->level() == x[1].toInt())
    return batched->value().movedim(batched->bdim(), x[3].toInt());
  const at::Tensor once = tensor.unsqueeze(x[3].toInt());
  std::vector<int64_t> sizes = once.sizes().vec();
  sizes[c10::maybe_wrap_dim(x[3].toInt(), once.dim())] = x[2].toInt();
  return once.expand(sizes);
}

struct VmapPart {
  std::string_view name;
  size_t operands;
  c10::IValue (*apply)(const Stack&);
};

constexpr auto kVmapParts = std::to_array<VmapPart>({
    {"lazy_load_decompositions", 0, [](const Stack&) { return c10::IValue(); }},
    {"_vmap_increment_nesting", 2, enter_vmap},
    {"_vmap_decrement_nesting", 0, leave_vmap},
    {"_add_batch_dim", 3, hide_dimension},
    {"_remove_batch_dim", 4, show_dimension},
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

VmapScope::VmapScope() : depth_(functorch::getDynamicLayerStack().size()) {}

VmapScope::~VmapScope() {
  while (functorch::getDynamicLayerStack().size() > depth_) functorch::popDynamicLayerAndDeleteMetadata();
}

}  // namespace lockstep::detail::exported
