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

/// A file's bytes, without a copy of the tensors that are already contiguous and on the CPU.
class EncodedSafetensors {
 public:
  explicit EncodedSafetensors(const Safetensors& contents);

  /// Valid while this object lives.
  [[nodiscard]] std::vector<std::string_view> pieces() const;
  [[nodiscard]] std::string bytes() const;

 private:
  std::string header_;
  std::vector<at::Tensor> tensors_;
};

Safetensors decode_safetensors(std::string_view bytes);

class InputFile;

/// Makes the tensor whose bytes start at that offset in the file.
using PlaceTensor = std::function<at::Tensor(uint64_t offset, at::IntArrayRef shape, at::ScalarType type)>;

/// Checks a file's header, and leaves it to `place` how its tensors get into memory.
Safetensors place_safetensors(const InputFile& file, const PlaceTensor& place);

}  // namespace detail
}  // namespace lockstep
