#include <lockstep/data/file_names.h>

#include <algorithm>
#include <array>
#include <cctype>

#include <lockstep/core/error.h>
#include <lockstep/core/file.h>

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

std::string_view picture_kind(std::string_view bytes) {
  using namespace std::string_view_literals;
  struct Signature {
    std::string_view kind;
    std::string_view start;  ///< '?' stands for any byte.
  };
  constexpr auto kSignatures = std::to_array<Signature>({
      {"JPEG", "\xFF\xD8\xFF"},
      {"PNG", "\x89PNG"},
      {"WebP", "RIFF????WEBP"},
      {"GIF", "GIF8?a"},
      {"BMP", "BM?????????????\0\0\0"sv},
      {"TIFF", "II*\0"sv},
      {"TIFF", "MM\0*"sv},
      {"TIFF", "II+\0"sv},
      {"TIFF", "MM\0+"sv},
      {"HEIF", "????ftyphei"},
      {"HEIF", "????ftypmif1"},
      {"AVIF", "????ftypavi"},
      {"JPEG XL", "\xFF\x0A"},
      {"JPEG XL", "\0\0\0\x0CJXL "sv},
      {"JPEG 2000", "\0\0\0\x0CjP  "sv},
  });
  const auto fits = [](char wanted, char given) { return wanted == '?' || wanted == given; };
  for (const auto& [kind, start] : kSignatures) {
    if (std::ranges::equal(start, bytes.substr(0, start.size()), fits)) return kind;
  }
  const bool is_netpbm = bytes.size() > 3 && bytes[0] == 'P' && bytes[1] >= '1' && bytes[1] <= '6' &&
                         bytes.find_first_not_of(" \r\n", 2) > 2 &&
                         bytes.find_first_not_of(" \r\n", 2) == bytes.find_first_of("#123456789", 2);
  return is_netpbm ? "Netpbm" : "";
}

std::string_view picture_kind_of_file(const std::filesystem::path& path) try {
  constexpr uint64_t kLongestSignature = 18;
  const InputFile file(path);
  std::string start(std::min(file.size(), kLongestSignature), '\0');
  file.read(0, start.data(), start.size());
  return picture_kind(start);
} catch (const Error&) {
  return "";
}

}  // namespace lockstep::detail
