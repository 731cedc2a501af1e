#pragma once

// An exported graph, with every name and operator resolved.

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>

#include <lockstep/core/batch_norm_hook.h>
#include <lockstep/models/exported/schema.h>

namespace lockstep::detail::exported {

using Stack = std::vector<c10::IValue>;

/// A place in `Graph::values`.
using ValueId = size_t;

/// Where a result is None, or an input is a constant.
inline constexpr ValueId kNoValue = SIZE_MAX;

/// An input of a graph, or a result of one of its nodes.
struct Value {
  enum class Kind : uint8_t { Tensor, Int, Float, Bool };

  std::string name;
  Kind kind = Kind::Tensor;

  /// Of a tensor. An integer has its one size here.
  TensorMeta meta;
};

/// An argument of a node.
struct Operand {
  enum class Kind : uint8_t {
    Constant,
    Value,
    ValueAsTensor,  ///< A number, where the operator takes a tensor.
    ValueAsFloat,
    List,
    Dict,    ///< Its elements are keys and values in turn.
    Device,  ///< Wherever the model is now.
  };

  Kind kind = Kind::Constant;
  c10::IValue constant;
  ValueId value = kNoValue;
  std::vector<Operand> elements;
  c10::TypePtr element_type;

  static Operand of(c10::IValue constant) { return {.constant = std::move(constant)}; }
  static Operand of_value(ValueId value) { return {.kind = Kind::Value, .value = value}; }

  [[nodiscard]] bool is_none() const { return kind == Kind::Constant && constant.isNone(); }
  [[nodiscard]] bool is(bool flag) const { return constant.isBool() && constant.toBool() == flag; }
  void for_each_value(const std::function<void(ValueId)>& visit) const;
};

/// What one forward pass knows beside its values.
struct Call {
  c10::Device device;
  Sizes sizes;

  /// Empty unless the batch norms are synchronised.
  const BatchNormFunction& batch_norm;

  /// Of that function and the graph. A recomputed block keeps it until backward.
  std::shared_ptr<const void> owner;

  /// For the nodes that loss_rule.h adds.
  std::shared_ptr<struct LossCounts> counts = {};
};

struct Graph;

struct Node {
  /// Such as "aten.linear.default".
  std::string target;

  /// The module and the line of Python that it came from, as far as the archive says.
  std::string origin;

  /// The outermost element of a list of modules that it is in, such as "encoder.layer.0". Empty if there is none.
  std::string block;

  /// With one, `inputs` follows its schema.
  std::optional<c10::OperatorHandle> op;

  /// Replaces the arguments on the stack with the results. If it is empty, `op` does.
  std::function<void(const Node&, Stack&, const Call&)> run;

  std::vector<Operand> inputs;

  /// One for each result, and for each tensor of a result that is a list.
  std::vector<ValueId> outputs;

  /// Their last inputs are the node's last inputs.
  std::vector<Graph> subgraphs;

  /// The values that nothing needs after this node.
  std::vector<ValueId> last_uses;

  /// Whether it calls this operator: in any overload for such as "aten::view", and in one for "aten.view.default".
  [[nodiscard]] bool is(std::string_view name) const { return op && (op->schema().name() == name || target == name); }
  [[nodiscard]] bool is_any(std::initializer_list<std::string_view> names) const;

  /// The argument of this name, or null if the operator has none.
  [[nodiscard]] const Operand* argument(std::string_view name) const;
  Operand* argument(std::string_view name);

  /// The target and the origin, for messages.
  [[nodiscard]] std::string describe() const;
};

/// Consecutive nodes whose activations are dropped, and computed again in backward.
struct RecomputedNodes {
  size_t first;
  size_t end;
  std::vector<ValueId> inputs;  ///< What they take from before them.
};

struct Graph {
  std::vector<Value> values;
  std::vector<ValueId> inputs;
  std::vector<Node> nodes;
  std::vector<Operand> outputs;
  std::vector<RecomputedNodes> recomputed;  ///< In order.

  ValueId add_value(Value value);

  /// Calls `visit` on each node, those of subgraphs too.
  void for_each_node(const std::function<void(Node&)>& visit);
};

/// Throws if the JSON is no sound graph. Each distinct thing that this build cannot run is added to `problems` instead,
/// and the graph must then not be run. `home` is the device that the model was on when it was exported.
Graph read_graph(const Json& json, c10::DeviceType home, std::vector<std::string>& problems);

}  // namespace lockstep::detail::exported
