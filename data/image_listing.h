#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::detail {

/// Files and their labels, in little memory and in a form that can be sent.
class ImageListing {
 public:
  /// The pictures under each folder of `root`, in torchvision's order. Without `classes`, those are the folders' names.
  static ImageListing walk(const std::filesystem::path& root, const std::vector<std::string>& classes);

  /// Throws if a file is a picture of a kind that has no decoder. Those that are named as JPEG, PNG or WebP are looked
  /// into for only a few seconds, since there may be millions on a slow disk.
  void require_decodable_kinds(const std::filesystem::path& root) const;

  static ImageListing from_bytes(std::string_view bytes);
  [[nodiscard]] std::string bytes() const;

  void add(std::string_view file, int64_t label);
  [[nodiscard]] std::string_view file(int64_t index) const;

  std::vector<std::string> classes;
  std::vector<int64_t> labels;

 private:
  std::string files_;
  std::vector<int64_t> ends_;
};

}  // namespace lockstep::detail
