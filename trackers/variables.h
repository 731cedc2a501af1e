#pragma once

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <map>
#include <string>

#include <lockstep/core/environment.h>
#include <lockstep/core/error.h>

namespace lockstep::detail {

/// The environment as trackers see it, in which a Logger's own values come first. Empty means unset.
class Variables {
 public:
  explicit Variables(std::map<std::string, std::string> own) : own_(std::move(own)) {}

  [[nodiscard]] std::string get(const std::string& name) const {
    const auto found = own_.find(name);
    return found != own_.end() ? found->second : process_variable(name).value_or("");
  }

  [[nodiscard]] bool flag(const std::string& name, bool if_unset = false) const {
    std::string value = get(name);
    for (char& letter : value) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    if (value.empty()) return if_unset;
    if (value == "1" || value == "true" || value == "yes" || value == "on") return true;
    if (value == "0" || value == "false" || value == "no" || value == "off") return false;
    fail("the environment variable ", name, " is ", quote(get(name)), ", but must be true or false");
  }

  void set(const std::string& name, std::string value) { own_[name] = std::move(value); }

 private:
  std::map<std::string, std::string> own_;
};

/// The first that is not empty.
inline std::string first_given(std::initializer_list<std::string> choices) {
  const auto* found = std::ranges::find_if_not(choices, [](const std::string& choice) { return choice.empty(); });
  return found == choices.end() ? "" : *found;
}

}  // namespace lockstep::detail
