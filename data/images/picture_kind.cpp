#include <lockstep/data/images/picture_kind.h>

#include <algorithm>
#include <array>
#include <string>

#include <lockstep/core/error.h>
#include <lockstep/core/file.h>

namespace lockstep::detail {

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
