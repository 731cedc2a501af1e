#pragma once

#include <sys/stat.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include <lockstep/core/file.h>

// Where in a file each weight came from. That belongs to the tensor, and stays with it when it moves to a GPU or is
// sharded. It does not say that the tensor still has those values.

namespace lockstep::detail {

/// One version of a file. It is open only while something holds it so, since a removed file takes up room till then.
class WeightFile {
 public:
  explicit WeightFile(const std::shared_ptr<const InputFile>& input);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const std::filesystem::path& absolute_path() const { return absolute_path_; }

  /// Null if nothing has held it open, and it is no longer in its place.
  [[nodiscard]] std::shared_ptr<const InputFile> open() const;

  /// For a file that a checkpoint relies on, so that it can still be read if it is replaced or removed.
  void keep_open() const;

  /// Whether it is a part of a checkpoint, and so no origin.
  [[nodiscard]] bool may_be_pruned() const;

  /// Why its bytes cannot be trusted, as "was written to", or an empty text.
  [[nodiscard]] std::string change() const;

  /// Whether it is unchanged, and its path still names it.
  [[nodiscard]] bool is_in_place() const;

  /// Throws if it has changed.
  void read(uint64_t offset, void* destination, uint64_t count) const;

 private:
  std::filesystem::path path_;
  std::filesystem::path absolute_path_;
  struct stat status_{};
  mutable std::mutex mutex_;
  mutable std::weak_ptr<const InputFile> input_;
  mutable std::shared_ptr<const InputFile> kept_;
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

/// Checksums of blocks of `tensor`, or of this rank's share of it, which are taken on its device. Whatever changes or
/// moves in it, they stay the same with a chance of at most 1 in 2^32. They are empty if it cannot equal an origin.
std::vector<int64_t> block_checksums(const at::Tensor& tensor);

void note_origin(const at::Tensor& tensor, std::shared_ptr<const Origin> origin);

/// Null if it has none.
std::shared_ptr<const Origin> origin_of(const at::Tensor& tensor);

/// Lets the tensor be mapped from any origin, now or later, whose offset is a multiple of `alignment`.
void allow_mapping(const at::Tensor& tensor, uint64_t alignment);
std::optional<uint64_t> mapping_alignment(const at::Tensor& tensor);

}  // namespace lockstep::detail
