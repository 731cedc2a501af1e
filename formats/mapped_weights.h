#pragma once

#include <map>
#include <optional>

#include <lockstep/core/module.h>
#include <lockstep/formats/safetensors.h>
#include <lockstep/formats/weight_origin.h>

// Weights whose memory is their origin's pages, so that processes share it. They are ordinary tensors: a write gives
// the writer its own copy of a page.

namespace lockstep::detail {

/// That of the memory which LibTorch allocates. With it, no kernel can tell that a tensor is mapped.
inline constexpr uint64_t kUsualAlignment = 64;

/// Gives a tensor the values of `origin` by mapping them. It returns false, and does nothing, if the tensor is too
/// small to be worth that or does not suit it, or if the system refuses.
bool map_origin(const at::Tensor& tensor, const std::shared_ptr<const Origin>& origin, uint64_t alignment);

/// Maps a tensor for which `allow_mapping` was called, if it has its origin's values in memory of its own.
void map_if_unchanged(const at::Tensor& tensor);

/// The origin from which a tensor is mapped, if nothing has written to it since. So that costs no pass over it.
const Origin* untouched_origin(const at::Tensor& tensor);

/// The CRC-32 of the tensors' bytes, one after another. It gathers sharded ones, and does not read untouched ones.
uint32_t crc32_of(const TensorMap& tensors);

/// For a contiguous tensor that is sharded. The exclusive or of all ranks' terms is the CRC-32 of the whole.
uint32_t crc32_term_of_share(const at::Tensor& tensor);

/// Whether this process has any mapped tensor.
bool is_anything_mapped();

/// A mapped tensor changes with its file, so whatever was computed from one counts only after a `check`.
class MappedFiles {
 public:
  MappedFiles() = default;
  explicit MappedFiles(const std::vector<NamedTensor>& tensors);
  explicit MappedFiles(const TensorMap& tensors);

  void add(const at::Tensor& tensor);

  /// Throws if one has changed. On a local file system, replacing or removing it does no harm.
  void check() const;

 private:
  std::map<std::shared_ptr<const WeightFile>, std::shared_ptr<const InputFile>> files_;  ///< Held open.
};

}  // namespace lockstep::detail
