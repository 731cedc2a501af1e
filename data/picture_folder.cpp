#include <lockstep/data/picture_folder.h>

#include <algorithm>
#include <array>

#include <lockstep/core/error.h>
#include <lockstep/data/file_names.h>

namespace lockstep {
namespace detail {
namespace {

namespace fs = std::filesystem;

/// A file with a picture's name is one, so that no damaged sample goes missing unseen. Others are known by what they
/// hold.
bool is_picture(const fs::path& folder, const std::string& name) {
  // Annotations are too many to open, and backups and unfinished downloads hold pictures that are no samples.
  constexpr auto kPassedOver = std::to_array<std::string_view>(
      {"txt", "json", "xml", "csv", "cls", "npy", "xmp", "bak", "old", "orig", "tmp", "part", "crdownload"});
  const size_t dot = name.rfind('.');
  const std::string extension = dot == std::string::npos ? "" : in_lower_case(name.substr(dot + 1));
  if (is_picture_extension(extension)) return true;
  return !name.ends_with('~') && std::ranges::count(kPassedOver, extension) == 0 &&
         !picture_kind_of_file(folder / name).empty();
}

/// `above` holds the real places of the folders on the way, where links may lead back.
PictureFolder list_part(const fs::path& root, const fs::path& part, std::vector<fs::path> above) {
  const fs::path whole = part.empty() ? root : root / part;
  PictureFolder folder{part};
  std::vector<std::string> folders;
  try {
    const fs::path place = fs::canonical(whole);
    if (std::ranges::count(above, place) > 0) return folder;
    above.push_back(place);
    for (const fs::directory_entry& entry : fs::directory_iterator(whole)) {
      std::string name = entry.path().filename();
      if (is_litter(name)) continue;
      if (std::error_code broken_link; entry.is_directory(broken_link)) {
        folders.push_back(std::move(name));
      } else {
        (is_picture(whole, name) ? folder.pictures : folder.other_files).push_back(std::move(name));
      }
    }
  } catch (const fs::filesystem_error& error) {
    fail("cannot list the folder ", quote(whole.string()), ": ", error.code().message());
  }
  for (std::vector<std::string>* names : {&folders, &folder.pictures, &folder.other_files}) std::ranges::sort(*names);
  for (const std::string& name : folders) folder.folders.push_back(list_part(root, part / name, above));
  return folder;
}

}  // namespace
}  // namespace detail

PictureFolder list_pictures(const std::filesystem::path& root) {
  return detail::list_part(root, {}, {});
}

}  // namespace lockstep
