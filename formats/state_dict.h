#pragma once

#include <concepts>
#include <string>
#include <string_view>
#include <type_traits>

#include <lockstep/formats/safetensors.h>

namespace lockstep {

/// An object's state as named tensors, numbers and texts: what a checkpoint stores of it. Numbers are kept as tensors
/// of no dimensions, so they come back exactly. The getters throw, naming the entry, if it is missing or of another
/// kind.
class StateDict {
 public:
  StateDict() = default;
  explicit StateDict(Safetensors contents) : contents_(std::move(contents)) {}

  /// The tensor is not copied.
  void set(const std::string& name, const at::Tensor& tensor) { contents_.tensors[name] = tensor; }
  void set(const std::string& name, std::string_view text) { contents_.metadata[name] = text; }

  template <class Number>
    requires std::is_arithmetic_v<Number>
  void set(const std::string& name, Number value) {
    if constexpr (std::is_floating_point_v<Number>) {
      set_real(name, value);
    } else {
      set_integer(name, static_cast<int64_t>(value));
    }
  }

  /// Adds the entries of `inner`, each named `prefix`, a dot and its own name.
  void set(const std::string& prefix, const StateDict& inner);

  /// `Value` is a number, `std::string`, `at::Tensor`, or `StateDict` for the entries under a prefix.
  template <class Value>
  [[nodiscard]] Value get(const std::string& name) const {
    if constexpr (std::is_floating_point_v<Value>) {
      return static_cast<Value>(real(name));
    } else if constexpr (std::is_integral_v<Value>) {
      return static_cast<Value>(integer(name));
    } else if constexpr (std::same_as<Value, std::string>) {
      return text(name);
    } else if constexpr (std::same_as<Value, StateDict>) {
      return section(name);
    } else {
      return tensor(name);
    }
  }

  [[nodiscard]] bool contains(const std::string& name) const;
  [[nodiscard]] const Safetensors& contents() const { return contents_; }

 private:
  void set_integer(const std::string& name, int64_t value);
  void set_real(const std::string& name, double value);
  [[nodiscard]] int64_t integer(const std::string& name) const;
  [[nodiscard]] double real(const std::string& name) const;
  [[nodiscard]] const std::string& text(const std::string& name) const;
  [[nodiscard]] const at::Tensor& tensor(const std::string& name) const;
  [[nodiscard]] StateDict section(const std::string& prefix) const;

  Safetensors contents_;
};

/// Anything that a checkpoint can hold. Both functions are called on every rank, so they may call collectives. What
/// `state_dict` returns on rank 0 is saved, and all ranks get that back.
template <class Object>
concept Stateful = requires(Object& object, const StateDict& state) {
  { object.state_dict() } -> std::convertible_to<StateDict>;
  object.load_state_dict(state);
};

}  // namespace lockstep
