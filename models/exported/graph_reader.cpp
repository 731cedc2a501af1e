#include <algorithm>
#include <array>
#include <unordered_map>

#include <lockstep/models/exported/graph.h>
#include <lockstep/models/exported/operators.h>

namespace lockstep::detail::exported {
namespace {

/// Each of the schema's kinds of list, and the kind of its elements.
constexpr auto kListKinds = std::to_array<std::pair<std::string_view, const char*>>({
    {"as_tensors", "as_tensor"},
    {"as_optional_tensors", "as_optional_tensor"},
    {"as_nested_tensors", "as_tensors"},
    {"as_ints", "as_int"},
    {"as_floats", "as_float"},
    {"as_bools", "as_bool"},
    {"as_strings", "as_string"},
    {"as_sym_ints", "as_sym_int"},
    {"as_sym_floats", "as_sym_float"},
    {"as_sym_bools", "as_sym_bool"},
    {"as_int_lists", "as_ints"},
    {"as_float_lists", "as_floats"},
});

std::optional<Value::Kind> number_kind(const std::string& kind) {
  if (kind == "as_sym_int") return Value::Kind::Int;
  if (kind == "as_sym_float") return Value::Kind::Float;
  return kind == "as_sym_bool" ? std::optional(Value::Kind::Bool) : std::nullopt;
}

/// The path of the innermost module, such as "encoder.layer.0.attention".
std::string module_of(const Json& metadata) {
  const std::string modules = metadata.value("nn_module_stack", "");
  const std::vector<std::string> innermost = split(modules.substr(modules.rfind(';') + 1), ',');
  return innermost.size() > 1 ? innermost[1] : "";
}

std::string block_of(const Json& metadata) {
  std::vector<std::string> names = split(module_of(metadata), '.');
  const auto number =
      std::ranges::find_if(names, [](const std::string& name) { return parse_integer(name).has_value(); });
  return number == names.end() ? "" : join(std::span(names.begin(), number + 1), ".");
}

/// Such as "encoder.layer.0, at model.py:31", from the innermost module and the innermost line outside PyTorch.
std::string origin_of(const Json& metadata) {
  constexpr size_t kLongest = 200;
  std::vector<std::string> parts;
  if (std::string module = module_of(metadata); !module.empty()) parts.push_back(std::move(module));
  std::string place;
  for (const std::string& line : split(metadata.value("stack_trace", ""), '\n')) {
    const size_t end = line.find("\", line ");
    if (end == std::string::npos || line.find("/torch/") != std::string::npos) continue;
    const size_t file = line.find_last_of("/\\\"", end - 1) + 1;
    const size_t number = line.find_first_of("0123456789", end);
    if (file < end && number != std::string::npos)
      place = concat("at ", line.substr(file, end - file), ':', line.substr(number, line.find(',', number) - number));
  }
  if (!place.empty()) parts.push_back(place);
  return join(parts).substr(0, kLongest);
}

class GraphReader {
 public:
  GraphReader(const Json& json, c10::DeviceType home, std::vector<std::string>& problems)
      : json_(json), home_(home), problems_(problems) {}

  Graph read() {
    for (const Json& input : list_of(json_.at("inputs"))) {
      const size_t before = graph_.inputs.size();
      define(input, graph_.inputs);
      if (graph_.inputs.size() != before + 1) fail("it is damaged: an input of the graph is a list");
    }
    for (const Json& node : list_of(json_.at("nodes"))) read_node(node);
    for (const Json& output : list_of(json_.at("outputs"))) graph_.outputs.push_back(operand_of(output));
    return std::move(graph_);
  }

 private:
  ValueId add_value(const std::string& name, Value::Kind kind) {
    Value value{.name = name, .kind = kind};
    if (kind == Value::Kind::Tensor && json_.at("tensor_values").contains(name))
      value.meta = tensor_meta_of(json_.at("tensor_values").at(name));
    if (kind == Value::Kind::Int && json_.at("sym_int_values").contains(name))
      value.meta.sizes = {size_of(json_.at("sym_int_values").at(name))};
    if (!ids_.try_emplace(name, graph_.values.size()).second) fail("it is damaged: ", quote(name), " is defined twice");
    return graph_.add_value(std::move(value));
  }

  /// Appends the values that an input or a result names.
  void define(const Json& argument, std::vector<ValueId>& ids) {
    const auto [kind, value] = choice_of(argument);
    if (kind == "as_tensors") {
      for (const Json& tensor : list_of(value))
        ids.push_back(add_value(name_of(tensor.at("name")), Value::Kind::Tensor));
    } else if (kind == "as_tensor") {
      ids.push_back(add_value(name_of(value.at("name")), Value::Kind::Tensor));
    } else if (const auto number = number_kind(kind); number && value.contains("as_name")) {
      ids.push_back(add_value(name_of(value.at("as_name")), *number));
    } else {
      ids.push_back(kNoValue);
    }
  }

  [[nodiscard]] Operand use(const Json& name) const {
    const auto found = ids_.find(name_of(name));
    if (found == ids_.end()) fail("it is damaged: ", quote(name_of(name)), " is used before it is computed");
    return Operand::of_value(found->second);
  }

  [[nodiscard]] Operand device_operand(c10::DeviceType type) const {
    const bool stays = type != home_ && (type == c10::kCPU || type == c10::kMeta);
    return stays ? Operand::of(c10::Device(type)) : Operand{.kind = Operand::Kind::Device};
  }

  [[nodiscard]] Operand operand_of(const Json& argument) const {
    const auto [kind, value] = choice_of(argument);
    return operand_of(kind, value);
  }

  [[nodiscard]] Operand operand_of(const std::string& kind, const Json& value) const {
    if (kind == "as_tensor") return use(value.at("name"));
    if (kind == "as_name") return use(value);
    if (kind == "as_optional_tensor" || number_kind(kind)) return operand_of(value);
    if (kind == "as_none") return {};
    if (kind == "as_int") return Operand::of(integer_of(value));
    if (kind == "as_float") return Operand::of(float_of(value));
    if (kind == "as_bool") return Operand::of(value.get<bool>());
    if (kind == "as_string" || kind == "as_operator") return Operand::of(value.get<std::string>());
    if (kind == "as_complex") return Operand::of(c10::complex(float_of(value.at("real")), float_of(value.at("imag"))));
    if (kind == "as_scalar_type") return Operand::of(scalar_type_of(value));
    if (kind == "as_layout") return Operand::of(layout_of(value));
    if (kind == "as_memory_format") return Operand::of(memory_format_of(value));
    if (kind == "as_device") return device_operand(device_type_of(value));
    if (kind == "as_string_to_argument") {
      Operand dict{.kind = Operand::Kind::Dict};
      for (const auto& [key, entry] : value.get_ref<const Json::object_t&>())
        dict.elements.insert(dict.elements.end(), {Operand::of(key), operand_of(entry)});
      return dict;
    }
    if (kind == "as_custom_obj") throw Unsupported("a node takes an object of a custom class, which is pickled");

    const auto* list = std::ranges::find(kListKinds, kind, &decltype(kListKinds)::value_type::first);
    if (list == kListKinds.end()) throw Unsupported("a node takes an argument of the kind ", quote(kind));
    Operand operand{.kind = Operand::Kind::List};
    for (const Json& element : list_of(value)) operand.elements.push_back(operand_of(list->second, element));
    return operand;
  }

  std::vector<NamedOperand> read_arguments(const Json& json, Node& node) {
    std::vector<NamedOperand> arguments;
    for (const Json& input : list_of(json)) {
      const std::string name = name_of(input.at("name"));
      if (const auto [kind, value] = choice_of(input.at("arg")); kind == "as_graph") {
        node.subgraphs.push_back(read_graph(value.at("graph"), home_, problems_));
      } else if (node.target == "higher_order.wrap_with_autocast" && arguments.empty()) {
        arguments.push_back({name, device_operand(c10::Device(name_of(value)).type())});
      } else {
        arguments.push_back({name, operand_of(kind, value)});
      }
    }
    return arguments;
  }

  void read_node(const Json& json) {
    constexpr std::string_view kOperators = "torch.ops.";
    const std::string target = name_of(json.at("target"));
    const bool is_operator = target.starts_with(kOperators);
    Node node{.target = target.substr(is_operator ? kOperators.size() : 0),
              .origin = origin_of(json.at("metadata")),
              .block = block_of(json.at("metadata"))};
    // It asserts the type and device of the export, which autocast and a GPU rightly change.
    if (node.target == "aten._assert_tensor_metadata.default") return;

    std::optional<std::vector<NamedOperand>> arguments;
    noting_problems(node, [&] { arguments = read_arguments(json.at("inputs"), node); });
    for (const Json& output : list_of(json.at("outputs"))) define(output, node.outputs);
    if (!arguments) return;
    noting_problems(node, [&] {
      if (!is_operator) {
        bind_function(node, *arguments);
      } else if (node.target.starts_with("higher_order.")) {
        bind_higher_order(node, *arguments, graph_);
      } else {
        bind_operator(node, node.target, *arguments, graph_);
      }
      graph_.nodes.push_back(std::move(node));
    });
  }

  void noting_problems(const Node& node, const std::function<void()>& work) {
    constexpr size_t kMostProblems = 100;
    try {
      work();
    } catch (const Unsupported& problem) {
      const auto is_same = [&](const std::string& known) { return known.starts_with(problem.what()); };
      if (problems_.size() == kMostProblems || std::ranges::any_of(problems_, is_same)) return;
      problems_.push_back(concat(problem.what(), node.origin.empty() ? "" : " (" + printable(node.origin) + ')'));
    }
  }

  const Json& json_;
  c10::DeviceType home_;
  std::vector<std::string>& problems_;
  std::unordered_map<std::string, ValueId> ids_;
  Graph graph_;
};

}  // namespace

Graph read_graph(const Json& json, c10::DeviceType home, std::vector<std::string>& problems) {
  return GraphReader(json, home, problems).read();
}

}  // namespace lockstep::detail::exported
