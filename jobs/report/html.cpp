#include <lockstep/jobs/report/html.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include <lockstep/jobs/job.h>

namespace lockstep::jobs {
namespace {

/// Control characters other than white space, and the bidirectional embeddings, overrides and isolates.
bool is_unseen(std::string_view character) {
  // UTF-8 sorts as its code points do.
  constexpr std::array<std::pair<std::string_view, std::string_view>, 6> kRanges{{{{"\0", 1}, "\x08"},
                                                                                  {"\x0b", "\x0c"},
                                                                                  {"\x0e", "\x1f"},
                                                                                  {"\x7f", "\xc2\x9f"},
                                                                                  {"\xe2\x80\xaa", "\xe2\x80\xae"},
                                                                                  {"\xe2\x81\xa6", "\xe2\x81\xa9"}}};
  return std::ranges::any_of(kRanges,
                             [&](const auto& range) { return range.first <= character && character <= range.second; });
}

int leading_ones(char byte) {
  return std::countl_one(static_cast<unsigned char>(byte));
}

}  // namespace

Html::Html(std::string_view text) {
  const auto valid = Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace)).get<std::string>();
  for (std::string_view rest = valid; !rest.empty();) {
    const std::string_view character = rest.substr(0, static_cast<size_t>(std::max(1, leading_ones(rest.front()))));
    rest.remove_prefix(character.size());
    if (is_unseen(character)) {
      const std::string in_quotes = Json(character).dump(-1, ' ', /*ensure_ascii=*/true);
      markup_ += in_quotes.substr(1, in_quotes.size() - 2);
    } else if (character.find_first_of("<>&\"'") == 0) {
      markup_ += "&#" + std::to_string(character.front()) + ';';
    } else {
      markup_ += character;
    }
  }
}

Html::Html(const char* pattern, std::initializer_list<Html> parts) {
  std::string_view rest = pattern;
  for (const Html& part : parts) {
    const size_t place = rest.find("{}");
    markup_.append(rest.substr(0, place)).append(part.markup_);
    rest.remove_prefix(place + 2);
  }
  markup_ += rest;
}

Html user_text(std::string_view text, size_t most_bytes) {
  size_t end = std::min(text.size(), most_bytes);
  while (end < std::min(text.size(), most_bytes + 3) && leading_ones(text[end]) == 1) ++end;
  return html("<bdi>{}{}</bdi>", text.substr(0, end), end < text.size() ? "…" : "");
}

}  // namespace lockstep::jobs
