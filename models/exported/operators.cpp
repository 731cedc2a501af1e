#include <lockstep/models/exported/operators.h>

#include <algorithm>

#include <lockstep/torch_internals/operator_arguments.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep::detail::exported {
namespace {

/// Whether an operator can reach beyond its tensors: to a file by its name, or to other processes.
bool reaches_outside(const c10::FunctionSchema& schema) {
  const auto names_a_file = [](const c10::Argument& argument) {
    const auto has = [&](const char* word) { return argument.name().find(word) != std::string::npos; };
    return argument.type()->str().starts_with("str") && (has("file") || has("path") || has("dir") || has("url"));
  };
  const std::string library = schema.name().substr(0, schema.name().find("::"));
  return std::ranges::any_of(schema.arguments(), names_a_file) || library.find("c10d") != std::string::npos ||
         library == "symm_mem" || library == "_dtensor";
}

c10::OperatorHandle find_operator(const std::string& target) {
  const std::vector<std::string> parts = split(target, '.');
  std::optional<c10::OperatorHandle> op;
  if (parts.size() == 3) {
    op = c10::Dispatcher::singleton().findSchema({parts[0] + "::" + parts[1], parts[2] == "default" ? "" : parts[2]});
  }
  if (!op) {
    throw Unsupported("the operator ", quote(target),
                      target.starts_with("aten.")
                          ? " is not in this LibTorch. Export with the same version of PyTorch"
                          : " is not in this program. Link the C++ library that registers it, with --no-as-needed. "
                            "One that is written in Python has none: lockstep_export.export then names the way out");
  }
  if (reaches_outside(op->schema()))
    throw Unsupported("the operator ", quote(target), " touches files or other processes, which a graph may not");
  return *op;
}

bool takes_number(const c10::Type& type, Value::Kind kind) {
  if (type.kind() == c10::TypeKind::NumberType) return true;
  return type.kind() == (kind == Value::Kind::Bool ? c10::TypeKind::BoolType : c10::TypeKind::IntType) &&
         kind != Value::Kind::Float;
}

/// Converts `operand` as Python's binding of the operator would. Returns false if it does not suit `type`.
bool convert(Operand& operand, const c10::TypePtr& type, const Graph& graph) {
  if (const auto optional = type->cast<c10::OptionalType>())
    return operand.is_none() || convert(operand, optional->getElementType(), graph);
  const bool wants_tensor = type->kind() == c10::TypeKind::TensorType;
  const bool wants_float = type->kind() == c10::TypeKind::FloatType;

  if (operand.kind == Operand::Kind::Device) return type->kind() == c10::TypeKind::DeviceObjType;
  if (operand.kind == Operand::Kind::List) {
    if (type->kind() != c10::TypeKind::ListType) return false;
    operand.element_type = type->containedType(0);
    return std::ranges::all_of(operand.elements,
                               [&](Operand& element) { return convert(element, operand.element_type, graph); });
  }
  if (operand.kind == Operand::Kind::Dict) {
    if (type->kind() != c10::TypeKind::DictType) return false;
    operand.element_type = type->containedType(1);
    for (size_t place = 0; place < operand.elements.size(); ++place) {
      if (!convert(operand.elements[place], type->containedType(place % 2), graph)) return false;
    }
    return true;
  }
  if (operand.kind == Operand::Kind::Value) {
    const Value::Kind kind = graph.values[operand.value].kind;
    if (kind == Value::Kind::Tensor) return wants_tensor;
    if (wants_tensor) operand.kind = Operand::Kind::ValueAsTensor;
    if (wants_float) operand.kind = Operand::Kind::ValueAsFloat;
    return wants_tensor || wants_float || takes_number(*type, kind);
  }

  c10::IValue& constant = operand.constant;
  if (constant.isNone() && wants_tensor) constant = at::Tensor();
  if (!constant.isScalar()) return wants_tensor ? constant.isTensor() : constant.type()->isSubtypeOf(*type);
  if (wants_tensor) constant = wrapped_number(constant.toScalar());
  if (wants_float) constant = constant.toScalar().toDouble();
  if (type->kind() == c10::TypeKind::BoolType) constant = constant.toScalar().toBool();
  if (type->kind() == c10::TypeKind::IntType && constant.isBool()) constant = constant.toScalar().toLong();
  return wants_tensor || type->kind() == c10::TypeKind::NumberType || constant.type()->isSubtypeOf(*type);
}

/// Makes a list of constants one constant, so that no call has to build it.
void fold(Operand& operand) {
  if (operand.kind != Operand::Kind::List) return;
  std::ranges::for_each(operand.elements, fold);
  BoxedList list(operand.element_type);
  for (const Operand& element : operand.elements) {
    if (element.kind != Operand::Kind::Constant) return;
    list.push_back(element.constant);
  }
  operand = Operand::of(list);
}

bool takes_list(const c10::Argument& argument) {
  const auto optional = argument.type()->cast<c10::OptionalType>();
  return (optional ? optional->getElementType() : argument.type())->kind() == c10::TypeKind::ListType;
}

}  // namespace

void bind_operator(Node& node, const std::string& target, const std::vector<NamedOperand>& arguments,
                   const Graph& graph) {
  const c10::OperatorHandle op = find_operator(target);
  const std::vector<c10::Argument>& wanted = op.schema().arguments();
  const auto mismatch = [&](const std::string& name) {
    return Unsupported("the operator ", quote(target), " does not take its argument ", quote(name),
                       " as the graph gives it. Here it is ", op.schema());
  };

  std::vector<std::optional<Operand>> given(wanted.size());
  for (size_t place = 0; place < arguments.size(); ++place) {
    const std::string& name = arguments[place].name;
    const size_t index = name.empty() ? place : op.schema().argumentIndexWithName(name).value_or(INT_MAX);
    if (index >= wanted.size() || given[index]) throw mismatch(name);
    Operand operand = arguments[place].operand;
    if (takes_list(wanted[index]) && operand.kind != Operand::Kind::List && !operand.is_none()) {
      operand = {.kind = Operand::Kind::List, .elements = std::vector(wanted[index].N().value_or(1), operand)};
    }
    if (!convert(operand, wanted[index].type(), graph)) throw mismatch(wanted[index].name());
    fold(operand);
    given[index] = std::move(operand);
  }

  node.inputs.clear();
  for (size_t index = 0; index < wanted.size(); ++index) {
    const std::optional<c10::IValue>& usual = wanted[index].default_value();
    if (!given[index] && !usual) throw mismatch(wanted[index].name());
    node.inputs.push_back(given[index] ? *std::move(given[index]) : Operand::of(*usual));
  }
  node.op = op;
}

}  // namespace lockstep::detail::exported
