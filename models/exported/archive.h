#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <set>
#include <string>

#include <nlohmann/json.hpp>

#include <lockstep/core/file.h>

namespace caffe2::serialize {
class PyTorchStreamReader;
}

namespace lockstep::detail::exported {

inline constexpr uint64_t kMaxJsonBytes = uint64_t{64} << 20U;
inline constexpr size_t kMaxJsonDepth = 128;

/// The records of a `.pt2` file, which is an uncompressed zip. Each is checked against its checksum as it is read, and
/// none can be larger than the file.
class Archive {
 public:
  explicit Archive(const InputFile& file);
  ~Archive();

  [[nodiscard]] const std::set<std::string>& names() const { return names_; }
  [[nodiscard]] uint64_t file_size() const { return file_.size(); }
  [[nodiscard]] uint64_t size_of(const std::string& name) const { return locate(name).size; }

  /// Without a destination, it only checks the record.
  void read(const std::string& name, void* destination) const;
  [[nodiscard]] std::string text(const std::string& name) const;
  [[nodiscard]] nlohmann::json json(const std::string& name) const;

 private:
  struct Record {
    uint64_t offset;
    uint64_t size;
    uint32_t crc32;
  };

  [[nodiscard]] Record locate(const std::string& name) const;

  const InputFile& file_;
  std::unique_ptr<caffe2::serialize::PyTorchStreamReader> reader_;
  std::set<std::string> names_;
};

}  // namespace lockstep::detail::exported
