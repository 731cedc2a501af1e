#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace lockstep::detail {

/// `text`, with U+FFFD in place of each byte that is not UTF-8.
std::string valid_utf8(std::string_view text);

/// At most `most` characters of `text`, with `filler` in place of each that is not `allowed`.
std::string keep_characters(std::string_view text, const std::function<bool(char32_t)>& allowed, size_t most,
                            std::string_view filler = "_");

std::string first_characters(std::string_view text, size_t most);

bool is_ascii_word(char32_t character);

/// At most `most` ASCII letters, digits, '_' and '-', with '-' in place of anything else.
std::string slug(std::string_view text, size_t most);

std::string random_hex(size_t digits);

/// `wanted`, if `original` is the first name to be mapped to it. Otherwise it gets a suffix: "_2", "_3" and so on. The
/// owners are recorded in `notes` under `kind`, so that a resumed run agrees.
std::string claim_name(std::map<std::string, std::string>& notes, const std::string& kind, const std::string& original,
                       const std::string& wanted);

std::string html_escaped(std::string_view text);

/// `text` as one word of a shell command that the user is shown.
std::string shell_word(std::string_view text);

}  // namespace lockstep::detail
