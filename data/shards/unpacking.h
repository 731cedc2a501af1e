#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include <lockstep/core/file.h>

namespace lockstep::detail {

/// A file's bytes once they are unpacked. Errors say what is wrong with them, and do not name the file.
class Unpacker {
 public:
  virtual ~Unpacker() = default;

  /// Fills `block`, but for the file's end, and returns the count. By the end, every checksum has been compared.
  [[nodiscard]] virtual size_t read(std::span<char> block) = 0;

  /// Goes on at that byte, if that takes no unpacking.
  [[nodiscard]] virtual bool try_seeking(uint64_t /*byte*/) { return false; }
};

/// For a plain file, or one that gzip, zstd, xz or bzip2 wrote. It refers to `file`.
std::unique_ptr<Unpacker> unpack(const InputFile& file);

}  // namespace lockstep::detail
