#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include <c10/core/Scalar.h>

namespace lockstep::detail::exported {

/// A function of Python's numbers, with Python's rounding and types. Graphs compute sizes with them.
struct Arithmetic {
  std::string_view name;
  size_t operands;

  /// Throws on an overflow, or a division of integers by 0.
  c10::Scalar (*apply)(std::span<const c10::Scalar>);
};

/// By the last part of its name in Python, such as "floordiv" or "sym_max". Null if there is none.
const Arithmetic* find_arithmetic(std::string_view name);

/// The sizes of one call: by their symbols, such as "s72", and by their places, such as "ids.size()[0]".
using Sizes = std::unordered_map<std::string, int64_t>;

/// Arithmetic on sizes, in either of the ways that an archive writes it: SymPy's `Mul(Integer(2), Symbol('s0'))`, or
/// Python's `L['ids'].size()[0] % 2 == 0`.
class Expression {
 public:
  /// Nothing, if the text is anything more than such arithmetic.
  static std::optional<Expression> parse(std::string_view text);

  /// Nothing, if a size is not known. Throws as Arithmetic does.
  [[nodiscard]] std::optional<c10::Scalar> evaluate(const Sizes& sizes) const;

  [[nodiscard]] std::vector<std::string> variables() const;

  /// The function that is applied last, or nothing for a lone number or size.
  [[nodiscard]] std::string_view outermost() const;

 private:
  class Parser;

  /// A function, or else a variable, or else a number.
  struct Step {
    const Arithmetic* function = nullptr;
    std::string variable;
    c10::Scalar number;
  };

  /// In postfix order.
  std::vector<Step> steps_;
};

}  // namespace lockstep::detail::exported
