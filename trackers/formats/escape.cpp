#include <lockstep/trackers/formats/escape.h>

#include <algorithm>

#include <lockstep/core/text.h>
#include <lockstep/trackers/formats/names.h>

namespace lockstep::detail {

std::string html_escaped(std::string_view text) {
  std::string escaped;
  for (const char character : text) {
    const bool is_markup = std::string_view("<>&\"'").find(character) != std::string_view::npos;
    escaped += is_markup ? "&#" + std::to_string(character) + ';' : std::string(1, character);
  }
  return escaped;
}

std::string shell_word(std::string_view text) {
  const auto is_plain = [](unsigned char byte) { return is_ascii_word(byte) || (byte >= '-' && byte <= '/'); };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  return '\'' + join(split(printable(text), '\''), "'\\''") + '\'';
}

}  // namespace lockstep::detail
