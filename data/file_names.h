#pragma once

// What the names of files say, in folders and in tars alike.

#include <string>
#include <string_view>

namespace lockstep::detail {

/// Whether a file or folder of this name is hidden, or is what desktops, editors and file servers leave behind.
bool is_litter(std::string_view name);

std::string in_lower_case(std::string_view text);

/// Whether it is one of those that pictures have, such as "jpg" or "tiff".
bool is_picture_extension(std::string_view extension);

}  // namespace lockstep::detail
