#include <lockstep/core/identity.h>

#include <algorithm>
#include <iomanip>
#include <span>

#include <lockstep/core/text.h>

namespace lockstep {

void Identity::set(const std::string& name, std::string_view value, IfChanged if_changed) {
  set_list(name, {std::string(value)}, if_changed);
}

void Identity::set(const std::string& name, double value, IfChanged if_changed) {
  set(name, detail::rounded_text(value), if_changed);
}

void Identity::set_list(const std::string& name, std::vector<std::string> values, IfChanged if_changed) {
  for (std::string& value : values) value = printable(value);
  parts_[printable(name)] = {std::move(values), if_changed};
}

namespace detail {

std::string rounded_text(double number) {
  constexpr int kSignificantDigits = 12;
  return concat(std::setprecision(kSignificantDigits), number);
}

std::string encode_identity(const Identity& identity) {
  std::string text;
  for (const auto& [name, part] : identity.parts()) {
    text += name;
    for (const std::string& value : part.values) text.append(1, '\t').append(value);
    text += '\n';
  }
  return text;
}

Identity decode_identity(std::string_view text) {
  Identity identity;
  for (const std::string& line : split(text, '\n')) {
    const std::vector<std::string> fields = split(line, '\t');
    if (!line.empty()) identity.set_list(fields.front(), {fields.begin() + 1, fields.end()});
  }
  return identity;
}

std::string excerpt_of(const std::vector<std::string>& values, size_t first) {
  constexpr size_t kLongestWhole = 100;
  constexpr size_t kShown = 3;
  if (values.empty()) return "none";
  if (std::string whole = join(values); values.size() == 1 || whole.size() <= kLongestWhole) return whole;
  const auto shown = std::span(values).subspan(first, std::min(kShown, values.size() - first));
  return concat(
      first > 0 ? concat("[", first, " alike] ") : "", shown.empty() ? "and no more" : join(shown),
      first + shown.size() < values.size() ? concat(" [", values.size() - first - shown.size(), " more]") : "");
}

std::vector<ChangedPart> list_changes(const Identity& before, const Identity& after) {
  std::vector<ChangedPart> changes;
  for (const auto& [name, part] : after.parts()) {
    const auto other = before.parts().find(name);
    if (other == before.parts().end() || other->second.values == part.values) continue;
    const size_t first = std::ranges::mismatch(part.values, other->second.values).in1 - part.values.begin();
    changes.push_back({name, part.if_changed, excerpt_of(other->second.values, first), excerpt_of(part.values, first)});
  }
  return changes;
}

}  // namespace detail
}  // namespace lockstep
