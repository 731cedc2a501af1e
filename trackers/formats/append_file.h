#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include <lockstep/core/file.h>

namespace lockstep::detail {

/// A file that grows by whole pieces, without a buffer. It and its folder are created if need be.
class AppendFile {
 public:
  AppendFile() = default;
  explicit AppendFile(std::filesystem::path path);

  /// For a file of lines. It drops a last line that a crash cut short.
  static AppendFile of_lines(const std::filesystem::path& path);

  /// If this throws, as on a full disk, the file is as it was.
  void append(std::string_view bytes);

  /// Sets room aside on the disk for so many more bytes, if it can.
  void reserve(uint64_t bytes) const;

  void cut_to(uint64_t size);
  [[nodiscard]] uint64_t size() const;
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  Descriptor file_;
};

/// All of a file, or nothing if it is missing.
std::string contents_of(const std::filesystem::path& path);

}  // namespace lockstep::detail
