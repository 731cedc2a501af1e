#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace lockstep::detail {

/// The value of an environment variable. An empty one counts as unset.
std::optional<std::string> process_variable(const std::string& name);

/// Typed access to environment variables, whose source a test can replace.
struct Environment {
  std::function<std::optional<std::string>(const std::string&)> text = process_variable;

  /// Throws, naming the variable, if it is set to anything but an integer from `least` to `most`.
  [[nodiscard]] std::optional<int> integer(const std::string& name, int least, int most = INT32_MAX) const;
};

}  // namespace lockstep::detail
