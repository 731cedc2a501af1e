#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

using Seconds = std::chrono::duration<double>;

/// `text` with control characters escaped, so that it cannot break a line or drive a terminal.
std::string printable(std::string_view text);

/// `printable(text)` in single quotes.
std::string quote(std::string_view text);

namespace detail {

/// A stream in the classic locale. Its members are not inline, or each message would compile them again.
class ClassicStream final : public std::ostringstream {
 public:
  ClassicStream();
  ~ClassicStream() override;
  std::string take_text();
};

/// The parts as `operator<<` writes them, whatever the global locale.
template <class... Parts>
std::string concat(const Parts&... parts) {
  ClassicStream text;
  (text << ... << parts);
  return text.take_text();
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    text += concat(first ? "" : separator, item);
    first = false;
  }
  return text;
}

/// "rank 3", or "rank 0, rank 2". Long lists end with "and N more".
std::string name_ranks(const std::vector<int>& ranks);

/// The value, if all of `text` is a decimal integer.
std::optional<int64_t> parse_integer(std::string_view text);

std::vector<std::string> split(std::string_view text, char separator);

}  // namespace detail
}  // namespace lockstep
