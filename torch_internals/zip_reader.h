#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>

#include <lockstep/core/file.h>

namespace caffe2::serialize {
class PyTorchStreamReader;
}

namespace lockstep::detail {

/// The records of an uncompressed zip that PyTorch wrote. Each is checked against its checksum as it is read, and none
/// can be larger than the file. LibTorch's reader finds them, since libarchive reads a zip only from front to back.
class ZipReader {
 public:
  struct Record {
    uint64_t offset;
    uint64_t size;
    uint32_t crc32;
  };

  explicit ZipReader(const InputFile& file);
  ~ZipReader();

  [[nodiscard]] const std::set<std::string>& names() const { return names_; }
  [[nodiscard]] const InputFile& file() const { return file_; }
  [[nodiscard]] Record locate(const std::string& name) const;
  [[nodiscard]] uint64_t size_of(const std::string& name) const { return locate(name).size; }

  /// Without a destination, it only checks the record.
  void read(const std::string& name, void* destination) const;

 private:
  const InputFile& file_;
  std::unique_ptr<caffe2::serialize::PyTorchStreamReader> reader_;
  std::set<std::string> names_;
};

}  // namespace lockstep::detail
