#pragma once

#include <cstddef>
#include <initializer_list>
#include <string>
#include <string_view>

namespace lockstep::jobs {

/// A part of a page. Only a pattern can put markup into it: any other string is escaped on its way in.
class Html {
 public:
  Html() = default;

  /// Bytes that are not UTF-8 are replaced, and characters that control or reorder text are spelled out.
  explicit Html(std::string_view text);

  /// The markup of `pattern`, with the next of `parts` in place of each "{}".
  Html(const char* pattern, std::initializer_list<Html> parts);

  Html& operator+=(const Html& more) {
    markup_ += more.markup_;
    return *this;
  }

  [[nodiscard]] const std::string& markup() const { return markup_; }

 private:
  std::string markup_;
};

template <class... Parts>
Html html(const char* pattern, const Parts&... parts) {
  return Html(pattern, {Html(parts)...});
}

/// A user's text, cut after about `most_bytes`. Its direction of writing does not affect what stands around it.
Html user_text(std::string_view text, size_t most_bytes = 120);

}  // namespace lockstep::jobs
