#include <lockstep/data/file_names.h>

#include <algorithm>
#include <array>
#include <cctype>

namespace lockstep::detail {

bool is_litter(std::string_view name) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"__MACOSX", "__meta__", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"});
  return name.starts_with('.') || std::ranges::count(kNames, name) > 0;
}

std::string in_lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return lower;
}

bool is_picture_extension(std::string_view extension) {
  constexpr auto kExtensions =
      std::to_array<std::string_view>({"jpg", "jpeg", "jpe", "jfif", "png", "webp", "ppm", "bmp", "pgm", "tif", "tiff",
                                       "gif", "heic", "heif", "avif", "jxl"});
  return std::ranges::count(kExtensions, extension) > 0;
}

}  // namespace lockstep::detail
