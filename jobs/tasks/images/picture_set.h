#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace lockstep::jobs {

/// A file, or a part of a tar.
struct Picture {
  /// Its path from the set's root. That of a tar's member goes through the tar.
  std::string name;
  int64_t label = 0;

  /// The file that holds it among others, or nothing. That is a tar under the root, or else a file in the store.
  std::string holder = {};
  bool is_in_store = false;
  int64_t offset = 0;
  int64_t size = 0;

  /// Of its bytes, once it has been inspected.
  uint64_t checksum = 0;
};

/// Pictures that can be read in any order.
struct PictureSet {
  std::filesystem::path root;

  /// The folder of what was unpacked from compressed tars.
  std::filesystem::path store;

  std::vector<std::string> classes = {};
  std::vector<Picture> pictures = {};

  [[nodiscard]] std::string path_of(const Picture& picture) const { return root / picture.name; }
  [[nodiscard]] std::string bytes_of(const Picture& picture) const;

  /// How many pictures each class has.
  [[nodiscard]] std::vector<int64_t> class_sizes() const;
};

/// The file does not say where the root and the store lie.
void save_pictures(const std::vector<Picture>& pictures, const std::filesystem::path& file);
std::vector<Picture> load_pictures(const std::filesystem::path& file);

}  // namespace lockstep::jobs
