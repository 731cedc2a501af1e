#pragma once

#include <span>
#include <string_view>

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

}  // namespace lockstep::detail::exported
