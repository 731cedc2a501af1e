#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include <c10/core/ScalarType.h>

namespace lockstep::detail {

/// In bytes. Parts that different ranks write start on such lines.
constexpr int64_t kCacheLine = 64;

/// Contiguous elements in host memory, which it does not own.
struct Buffer {
  std::byte* data = nullptr;
  int64_t count = 0;
  c10::ScalarType type = c10::ScalarType::Byte;

  static Buffer of_bytes(void* start, size_t size) {
    return {static_cast<std::byte*>(start), static_cast<int64_t>(size)};
  }

  [[nodiscard]] int64_t element_size() const { return static_cast<int64_t>(c10::elementSize(type)); }
  [[nodiscard]] int64_t bytes() const { return count * element_size(); }

  /// Up to `length` elements from `first` on. It is empty if that lies past the end.
  [[nodiscard]] Buffer slice(int64_t first, int64_t length) const {
    first = std::min(first, count);
    return {data + first * element_size(), std::min(length, count - first), type};
  }

  void copy_from(const void* source) const {
    if (count > 0 && source != data) std::memcpy(data, source, bytes());
  }

  void copy_to(void* destination) const {
    if (count > 0 && destination != data) std::memcpy(destination, data, bytes());
  }
};

/// Divides a range of elements into one consecutive part for each rank.
class Partition {
 public:
  /// Parts of the given lengths, each multiplied by `unit`.
  static Partition of_lengths(const std::vector<int64_t>& lengths, int64_t unit = 1) {
    Partition partition;
    for (const int64_t length : lengths) partition.offsets_.push_back(partition.total() + length * unit);
    return partition;
  }

  /// Parts as equal as can be, the longer ones first, that start at multiples of `unit`.
  static Partition even(int64_t total, int parts, int64_t unit = 1) {
    const int64_t units = (total + unit - 1) / unit;
    Partition partition;
    partition.offsets_.reserve(parts + 1);
    for (int64_t part = 1; part <= parts; ++part) {
      partition.offsets_.push_back(std::min(total, (units / parts * part + std::min(part, units % parts)) * unit));
    }
    return partition;
  }

  [[nodiscard]] int parts() const { return static_cast<int>(offsets_.size()) - 1; }
  [[nodiscard]] int64_t total() const { return offsets_.back(); }
  [[nodiscard]] int64_t start(int part) const { return offsets_[part]; }
  [[nodiscard]] int64_t length(int part) const { return offsets_[part + 1] - offsets_[part]; }
  [[nodiscard]] Buffer part_of(const Buffer& whole, int part) const { return whole.slice(start(part), length(part)); }

  [[nodiscard]] int64_t longest() const {
    int64_t most = 0;
    for (int part = 0; part < parts(); ++part) most = std::max(most, length(part));
    return most;
  }

 private:
  std::vector<int64_t> offsets_{0};
};

}  // namespace lockstep::detail
