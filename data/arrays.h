#pragma once

// Files as tensors that are mapped and not read. A node's ranks share the pages, and only those in use take memory.
// Writing to such a tensor changes neither the file nor the other ranks' view. The file must not change meanwhile.
// One of more than a quarter of `ulimit -d`, or for which the kernel has no room to write, can only be read.

#include <filesystem>
#include <utility>

#include <lockstep/core/digest.h>
#include <lockstep/formats/safetensors.h>

namespace lockstep {

/// What `numpy.save` wrote, of numbers or booleans.
at::Tensor map_npy(const std::filesystem::path& path);

Safetensors map_safetensors(const std::filesystem::path& path);

/// A file that is nothing but numbers of one type, as NumPy's `tofile` writes it. The result has one dimension.
at::Tensor map_raw(const std::filesystem::path& path, at::ScalarType type);

/// A dataset over one long sequence of tokens. A sample is `length` of them in int64, and as targets the tokens that
/// follow each.
class TokenWindows {
 public:
  /// Windows start `stride` apart: by default `length`, so that each target is used once.
  TokenWindows(at::Tensor tokens, int64_t length, std::optional<int64_t> stride = {});

  [[nodiscard]] int64_t size() const { return (tokens_.size(0) - length_ - 1) / stride_ + 1; }
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> get(int64_t index) const;
  [[nodiscard]] std::string identity() const { return Digest().add(tokens_).add(length_).add(stride_).text(); }

 private:
  at::Tensor tokens_;
  int64_t length_;
  int64_t stride_;
};

}  // namespace lockstep
