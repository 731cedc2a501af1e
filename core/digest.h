#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace at {
class Tensor;
}

namespace lockstep {

/// A short checksum by which to tell data apart, as a dataset's `identity()` needs. It reads a bounded sample of what
/// is large. Checkpoints hold its results, so they must not change between releases.
class Digest {
 public:
  /// All of the bytes.
  Digest& add(std::string_view bytes);
  Digest& add(int64_t number);

  /// The type, the shape, and up to 262,144 elements from all over it. The strides and the device do not count, nor do
  /// the last bits of floating-point numbers, which depend on the processor that has computed them.
  Digest& add(const at::Tensor& tensor);

  /// A file's size and first 16 KiB, or else that it cannot be read. Its path does not count.
  Digest& add_file(const std::filesystem::path& path);

  /// Such as "checksum 5d41402abc4b".
  [[nodiscard]] std::string text() const;

 private:
  uint64_t hash_ = 0;
};

}  // namespace lockstep
