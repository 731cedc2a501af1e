#pragma once

#include <sys/stat.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include <ATen/core/Tensor.h>

#include <lockstep/core/file.h>

// Where in a file each weight came from. That belongs to the tensor, and stays with it when it moves to a GPU or is
// sharded. It does not say that the tensor still has those values.

namespace lockstep::detail {

class WeightFile : public InputFile {
 public:
  explicit WeightFile(InputFile file);

  [[nodiscard]] const std::filesystem::path& absolute_path() const { return absolute_path_; }

  /// Whether it is a part of a checkpoint, and so no origin.
  [[nodiscard]] bool may_be_pruned() const;

  /// Whether nothing has written into it since it was opened. It may have been replaced or removed.
  [[nodiscard]] bool is_unchanged() const;

  /// Whether it is unchanged, and its path still names it.
  [[nodiscard]] bool is_in_place() const;

 private:
  std::filesystem::path absolute_path_;
  struct stat status_{};
};

/// A safetensors file's tensor, or a `.pt2` file's record.
struct Origin {
  Origin(std::shared_ptr<const WeightFile> in, std::string name, uint64_t start, uint64_t bytes)
      : file(std::move(in)), entry(std::move(name)), offset(start), size(bytes) {}

  std::shared_ptr<const WeightFile> file;
  std::string entry;
  uint64_t offset;
  uint64_t size;
  mutable std::atomic<int64_t> known_crc32 = -1;

  /// Of all the bytes, which it reads at most once.
  [[nodiscard]] uint32_t crc32() const;

  /// Whether `tensor`, or this rank's share of it, has the bytes that the file has here. It reads both.
  [[nodiscard]] bool equals(const at::Tensor& tensor) const;
};

void note_origin(const at::Tensor& tensor, std::shared_ptr<const Origin> origin);

/// Null if it has none.
std::shared_ptr<const Origin> origin_of(const at::Tensor& tensor);

/// Lets the tensor be mapped from any origin, now or later, whose offset is a multiple of `alignment`.
void allow_mapping(const at::Tensor& tensor, uint64_t alignment);
std::optional<uint64_t> mapping_alignment(const at::Tensor& tensor);

}  // namespace lockstep::detail
