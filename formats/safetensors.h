#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

namespace lockstep {

using TensorMap = std::map<std::string, at::Tensor>;

/// The contents of a safetensors file.
struct Safetensors {
  TensorMap tensors;
  std::map<std::string, std::string> metadata;
};

/// Writes dense tensors of any device and strides. The file appears only when it is whole.
void save_safetensors(const std::filesystem::path& path, const Safetensors& contents);

/// Reads a file into CPU tensors. The whole header is checked against the file's size before any tensor is allocated.
Safetensors load_safetensors(const std::filesystem::path& path);

namespace detail {

/// A file's bytes, in pieces. It copies no tensor that is contiguous and on the CPU, and the others one at a time.
class EncodedSafetensors {
 public:
  explicit EncodedSafetensors(const Safetensors& contents);

  [[nodiscard]] uint64_t size() const { return size_; }

  /// The next bytes, which are valid until the next call. They are empty only at the end.
  std::string_view next(uint64_t most = UINT64_MAX);

  [[nodiscard]] std::string bytes() const;

 private:
  std::string header_;
  std::vector<at::Tensor> tensors_;  ///< Those that have elements.
  uint64_t size_ = 0;

  size_t piece_ = 0;  ///< The header is 0.
  uint64_t offset_in_piece_ = 0;
  at::Tensor plain_;  ///< Of that piece.
};

Safetensors decode_safetensors(std::string_view bytes);

class InputFile;

/// Makes the tensor whose bytes start at that offset in the file.
using PlaceTensor = std::function<at::Tensor(uint64_t offset, at::IntArrayRef shape, at::ScalarType type)>;

/// Checks a file's header, and leaves it to `place` how its tensors get into memory.
Safetensors place_safetensors(const InputFile& file, const PlaceTensor& place);

/// As `load_safetensors`, but tensors of several elements stay in the file, and are read whenever they are used.
Safetensors open_safetensors(const std::filesystem::path& path);

}  // namespace detail
}  // namespace lockstep
