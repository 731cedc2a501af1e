#pragma once

#include <concepts>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep {

/// One of a rule's options, under the name by which schedulers set it and checkpoints save it.
class RuleOption {
 public:
  /// `value` is a member of the rule.
  RuleOption(std::string name, std::variant<double*, int64_t*, bool*> value) : name_(std::move(name)), value_(value) {}

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] double get() const;
  void set(double value) const;

 private:
  std::string name_;
  std::variant<double*, int64_t*, bool*> value_;
};

/// The elements of one parameter that a rule is to update. The tensors have one shape and one type, float32 or float64,
/// and are on the rank's device. They are flat, and hold any part of the parameter, unless the rule needs it whole.
/// A complex number is two real ones, which a whole parameter has in a last dimension.
struct ParameterSlice {
  std::string_view name;

  /// Change it in place. For a 16-bit parameter these are its float32 master weights.
  at::Tensor parameter;

  /// The mean over all ranks and micro-batches, unscaled and clipped. It is a copy, which the rule may overwrite.
  at::Tensor gradient;

  /// One for each of the rule's `state_names`, which start at zero. Change them in place.
  std::vector<at::Tensor> state;

  /// Counts this parameter's updates from 1. A step that left it unused, or was skipped, does not count.
  int64_t step = 1;
};

/// An optimizer's options and arithmetic, for `ShardedOptimizer`. Each parameter group has a copy. It has
///
/// - `options()`, which lists every member that the arithmetic depends on. Schedulers expect one named "lr".
/// - `state_names()`, which names what it keeps for each element, whatever its options are.
/// - `update(slice)`, which calls no collective, and treats each element by itself.
///
/// and may have
///
/// - `check()`, which throws for options that make no sense. It is called before each step.
/// - `static constexpr bool kNeedsWholeParameters = true`, for arithmetic that relates elements, as a norm or a matrix
///   product does. Each parameter is then updated by one rank, in its own shape.
template <class Rule>
concept UpdateRule = std::copy_constructible<Rule> && requires(Rule& rule, const ParameterSlice& slice) {
  { rule.options() } -> std::convertible_to<std::vector<RuleOption>>;
  { std::as_const(rule).state_names() } -> std::convertible_to<std::vector<std::string>>;
  std::as_const(rule).update(slice);
};

/// For a rule's `check`. Throws unless `value` is at least 0 and below `limit`.
void check_rule_option(std::string_view rule, std::string_view option, double value,
                       double limit = std::numeric_limits<double>::infinity());

}  // namespace lockstep
