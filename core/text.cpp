#include <lockstep/core/text.h>

#include <algorithm>
#include <charconv>

namespace lockstep {

std::string printable(std::string_view text) {
  constexpr std::string_view kHexDigits = "0123456789abcdef";
  std::string result;
  for (const char character : text) {
    const auto code = static_cast<unsigned char>(character);
    if (code < 0x20 || code == 0x7f) {
      result += {'\\', 'x', kHexDigits[code / 16], kHexDigits[code % 16]};
    } else {
      result += character;
    }
  }
  return result;
}

std::string quote(std::string_view text) {
  return detail::concat('\'', printable(text), '\'');
}

namespace detail {

ClassicStream::ClassicStream() {
  imbue(std::locale::classic());
}

ClassicStream::~ClassicStream() = default;

std::string ClassicStream::take_text() {
  return std::move(*this).str();
}

std::string name_ranks(const std::vector<int>& ranks) {
  constexpr size_t kMostNamed = 8;
  std::vector<std::string> names;
  for (size_t i = 0; i < std::min(ranks.size(), kMostNamed); ++i) names.push_back(concat("rank ", ranks[i]));
  return join(names) + (ranks.size() > kMostNamed ? concat(" and ", ranks.size() - kMostNamed, " more") : "");
}

std::optional<int64_t> parse_integer(std::string_view text) {
  int64_t value = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || stop != text.data() + text.size()) return std::nullopt;
  return value;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char character : text) {
    if (character == separator) {
      parts.emplace_back();
    } else {
      parts.back() += character;
    }
  }
  return parts;
}

}  // namespace detail
}  // namespace lockstep
