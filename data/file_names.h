#pragma once

// What the names and the first bytes of files say, in folders and in tars alike.

#include <filesystem>
#include <string>
#include <string_view>

namespace lockstep::detail {

/// Whether a file or folder of this name is hidden, or is what desktops, editors and file servers leave behind.
bool is_litter(std::string_view name);

std::string in_lower_case(std::string_view text);

/// Whether it is one of those that pictures have, such as "jpg" or "tiff".
bool is_picture_extension(std::string_view extension);

/// The kind of picture that starts with these bytes, such as "JPEG" or "TIFF". Empty if they start none.
std::string_view picture_kind(std::string_view bytes);

/// The same for a file, of which it reads only the start. Empty too if that cannot be read.
std::string_view picture_kind_of_file(const std::filesystem::path& path);

inline bool has_decoder(std::string_view kind) {
  return kind == "JPEG" || kind == "PNG" || kind == "WebP";
}

}  // namespace lockstep::detail
