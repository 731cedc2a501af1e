#pragma once

#include <concepts>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include <lockstep/core/module.h>

namespace lockstep {

/// A tensor, or an ordered collection of further trees that may each have a name: what Python passes to and from a
/// model as tuples, lists and dicts. Copies share their tensors.
///
///   TensorTree by_position{ids, mask};
///   TensorTree by_name{{"input_ids", ids}, {"attention_mask", mask}};
///   TensorTree nested{image, {"hints", {{"boxes", boxes}, {"points", points}}}};
class TensorTree {
 public:
  struct Field;

  /// Holds nothing, as Python's None does.
  TensorTree() = default;

  // NOLINTBEGIN(google-explicit-constructor): each of these stands for the tree
  TensorTree(at::Tensor tensor) : tensor_(std::move(tensor)) {}
  TensorTree(std::initializer_list<Field> fields);
  TensorTree(const std::vector<at::Tensor>& tensors);
  TensorTree(const std::map<std::string, at::Tensor>& tensors);
  TensorTree(const std::pair<at::Tensor, at::Tensor>& tensors) : TensorTree(std::tuple(tensors)) {}

  template <std::convertible_to<TensorTree>... Parts>
  TensorTree(const std::tuple<Parts...>& parts) {
    std::apply([this](const Parts&... part) { (add("", part), ...); }, parts);
  }

  /// An int64 tensor of no dimensions.
  template <std::integral Integer>
  TensorTree(Integer number) : tensor_(tensor_of(static_cast<int64_t>(number))) {}

  operator at::Tensor() const { return tensor(); }
  // NOLINTEND(google-explicit-constructor)

  /// Appends a child. An empty name leaves it only its position.
  void add(std::string name, TensorTree child);

  /// The one tensor in the tree, at whatever depth. Throws, naming them, if there are more or none.
  [[nodiscard]] at::Tensor tensor() const;

  [[nodiscard]] bool is_tensor() const { return tensor_.defined(); }

  /// The number of children. A tensor is its own only child.
  [[nodiscard]] size_t size() const { return is_tensor() ? 1 : children_.size(); }
  [[nodiscard]] bool empty() const { return size() == 0; }
  [[nodiscard]] bool contains(std::string_view name) const;

  /// Empty for a child that has none.
  [[nodiscard]] std::string name(size_t position) const { return position < names_.size() ? names_[position] : ""; }

  // These throw, with the names that exist, if there is no such child.
  const TensorTree& operator[](size_t position) const;
  const TensorTree& operator[](std::string_view name) const;

  /// Every tensor in order, named by its path, such as "hidden_states.2".
  [[nodiscard]] std::vector<NamedTensor> leaves() const;

  /// The rows of the first tensor that has any dimension.
  [[nodiscard]] int64_t sample_count() const;

  template <class Visitor>
  void for_each_tensor(const Visitor& visit) {
    if (is_tensor()) visit(tensor_);
    for (TensorTree& child : children_) child.for_each_tensor(visit);
  }

 private:
  static at::Tensor tensor_of(int64_t number);
  [[nodiscard]] std::string label(size_t position) const;
  [[nodiscard]] std::string list_children() const;

  at::Tensor tensor_;
  std::vector<std::string> names_;
  std::vector<TensorTree> children_;
};

struct TensorTree::Field {
  template <std::convertible_to<TensorTree> Value>
  Field(const Value& unnamed) : value(unnamed) {}  // NOLINT(google-explicit-constructor)
  Field(std::string key, TensorTree named) : name(std::move(key)), value(std::move(named)) {}

  std::string name;
  TensorTree value;
};

}  // namespace lockstep
