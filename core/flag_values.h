#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include <lockstep/core/identity.h>

namespace lockstep::detail {

/// A program's flags as parts of the job's identity. It refers to their variables, and reads those when it is called.
class FlagValues {
 public:
  template <class Value>
  void add(const std::string& name, const Value& value) {
    // An elastic job's nodes may differ in it, and a resumed run does from the saved one.
    if (name != "--resume") texts_[name] = [name, &value] { return text_of(name, value); };
  }

  void remove(const std::string& name) { texts_.erase(name); }
  Identity operator()() const;

 private:
  /// Nothing for a value that is left out.
  using Text = std::optional<std::string>;

  static Text text_of(const std::string& name, const std::string& text);
  static Text text_of(const std::string& name, int64_t number);
  static Text text_of(const std::string& /*name*/, double number) { return rounded_text(number); }
  static Text text_of(const std::string& /*name*/, bool is_on) { return is_on ? "on" : "off"; }

  template <class Number>
  static Text text_of(const std::string& name, const std::optional<Number>& number) {
    return number ? text_of(name, *number) : "not given";
  }

  std::map<std::string, std::function<Text()>> texts_;
};

}  // namespace lockstep::detail
