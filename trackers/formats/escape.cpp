#include <lockstep/trackers/formats/escape.h>

#include <algorithm>
#include <charconv>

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

std::string url_encoded(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string encoded;
  for (const char character : text) {
    const auto byte = static_cast<unsigned char>(character);
    if (is_ascii_word(byte) || byte == '-' || byte == '.') {
      encoded += character;
    } else {
      encoded += {'%', kDigits[byte / 16], kDigits[byte % 16]};
    }
  }
  return encoded;
}

std::string url_decoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = 0;
    const bool is_escape = text[i] == '%' && i + 2 < text.size() &&
                           std::from_chars(&text[i + 1], &text[i + 1] + 2, byte, 16).ptr == &text[i + 1] + 2;
    decoded += is_escape ? static_cast<char>(byte) : text[i];
    if (is_escape) i += 2;
  }
  return decoded;
}

std::string shell_word(std::string_view text) {
  const auto is_plain = [](unsigned char byte) { return is_ascii_word(byte) || (byte >= '-' && byte <= '/'); };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  return '\'' + join(split(printable(text), '\''), "'\\''") + '\'';
}

}  // namespace lockstep::detail
