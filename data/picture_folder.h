#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace lockstep {

/// What a folder holds, in order, without what is hidden or what desktops leave behind.
struct PictureFolder {
  /// From the folder that was listed, whose own is empty.
  std::filesystem::path path;

  /// The names of the files that ImageFolder would take for pictures, and of the rest.
  std::vector<std::string> pictures;
  std::vector<std::string> other_files;

  std::vector<PictureFolder> folders;
};

/// All that lies under `root`, for a layout that ImageFolder does not read. It follows links, and one that leads back
/// is an empty folder.
PictureFolder list_pictures(const std::filesystem::path& root);

}  // namespace lockstep
