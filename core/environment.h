#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep::detail {

/// The value of an environment variable. An empty one counts as unset.
std::optional<std::string> process_variable(const std::string& name);

/// Typed access to environment variables, whose source a test can replace.
struct Environment {
  std::function<std::optional<std::string>(const std::string&)> text = process_variable;

  /// Throws, naming the variable, if it is set to anything but an integer from `least` to `most`.
  [[nodiscard]] std::optional<int> integer(const std::string& name, int least, int most = INT32_MAX) const;

  /// The place of its value among `choices`, or 0 if it is unset. Throws, naming the variable, for any other value.
  [[nodiscard]] size_t choice(const std::string& name, std::initializer_list<std::string_view> choices) const;
};

}  // namespace lockstep::detail
