#include <lockstep/core/environment.h>

#include <algorithm>
#include <cstdlib>

#include <lockstep/core/error.h>

namespace lockstep::detail {

std::optional<std::string> process_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<int> Environment::integer(const std::string& name, int least, int most) const {
  const auto value = text(name);
  if (!value) return std::nullopt;
  const auto number = parse_integer(*value);
  if (!number || *number < least || *number > most) {
    fail("the environment variable ", name, " is ", quote(*value), ", but must be a whole number from ", least,
         most == INT32_MAX ? " up" : concat(" to ", most));
  }
  return static_cast<int>(*number);
}

size_t Environment::choice(const std::string& name, std::initializer_list<std::string_view> choices) const {
  const auto value = text(name);
  if (!value) return 0;
  const auto* const found = std::ranges::find(choices, *value);
  if (found == choices.end())
    fail("the environment variable ", name, " is ", quote(*value), ", but must be one of ", join(choices));
  return found - choices.begin();
}

}  // namespace lockstep::detail
