#pragma once

#include <string>
#include <string_view>

namespace lockstep::detail {

std::string html_escaped(std::string_view text);

/// `text` as one word of a shell command that the user is shown.
std::string shell_word(std::string_view text);

}  // namespace lockstep::detail
