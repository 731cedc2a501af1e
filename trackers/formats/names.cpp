#include <lockstep/trackers/formats/names.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <random>

#include <lockstep/core/text.h>

namespace lockstep::detail {
namespace {

constexpr char32_t kMalformed = 0x110000;

struct Decoded {
  char32_t character;
  size_t bytes;
};

Decoded decode_first(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  const auto bytes = static_cast<size_t>(std::countl_one(lead));
  if (bytes == 0) return {lead, 1};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return {kMalformed, 1};
  char32_t character = lead & (0x7FU >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    if ((static_cast<unsigned char>(next) & 0xC0U) != 0x80U) return {kMalformed, 1};
    character = character << 6U | (static_cast<unsigned char>(next) & 0x3FU);
  }
  constexpr std::array<char32_t, 5> kLeastOfLength{0, 0, 0x80, 0x800, 0x10000};
  const bool is_surrogate = character >= 0xD800 && character <= 0xDFFF;
  if (character < kLeastOfLength.at(bytes) || character >= kMalformed || is_surrogate) return {kMalformed, 1};
  return {character, bytes};
}

}  // namespace

std::string keep_characters(std::string_view text, const std::function<bool(char32_t)>& allowed, size_t most,
                            std::string_view filler) {
  std::string kept;
  for (size_t count = 0; !text.empty() && count < most; ++count) {
    const auto [character, bytes] = decode_first(text);
    kept += character != kMalformed && allowed(character) ? text.substr(0, bytes) : filler;
    text.remove_prefix(bytes);
  }
  return kept;
}

std::string first_characters(std::string_view text, size_t most) {
  return keep_characters(text, [](char32_t /*any*/) { return true; }, most, "\xEF\xBF\xBD");
}

std::string valid_utf8(std::string_view text) {
  const bool is_ascii = std::ranges::all_of(text, [](char byte) { return static_cast<unsigned char>(byte) < 0x80; });
  return is_ascii ? std::string(text) : first_characters(text, SIZE_MAX);
}

bool is_ascii_word(char32_t character) {
  return (character >= 'a' && character <= 'z') || (character >= 'A' && character <= 'Z') ||
         (character >= '0' && character <= '9') || character == '_';
}

std::string slug(std::string_view text, size_t most) {
  return keep_characters(text, is_ascii_word, most, "-");
}

std::string random_hex(size_t digits) {
  std::random_device device;
  std::string text(digits, '0');
  for (char& digit : text) digit = "0123456789abcdef"[device() % 16];
  return text;
}

std::string claim_name(std::map<std::string, std::string>& notes, const std::string& kind, const std::string& original,
                       const std::string& wanted) {
  const std::string prefix = kind + ':';
  std::string name = wanted;
  for (int number = 2; notes.try_emplace(prefix + name, original).first->second != original; ++number)
    name = concat(wanted, '_', number);
  return name;
}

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
