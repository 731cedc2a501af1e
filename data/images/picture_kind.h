#pragma once

#include <filesystem>
#include <string_view>

namespace lockstep::detail {

/// The kind of picture that starts with these bytes, such as "JPEG" or "TIFF". Empty if they start none.
std::string_view picture_kind(std::string_view bytes);

/// The same for a file, of which it reads only the start. Empty too if that cannot be read.
std::string_view picture_kind_of_file(const std::filesystem::path& path);

inline bool has_decoder(std::string_view kind) {
  return kind == "JPEG" || kind == "PNG" || kind == "WebP";
}

}  // namespace lockstep::detail
