#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include <lockstep/trackers/formats/record.h>

namespace lockstep::detail {

/// A hash of a point's name, step and value. Parameters have none, and give 0.
uint64_t fingerprint(const Record& record);

/// A file of the fingerprints of the latest million or more points that a tracker took.
class Ledger {
 public:
  explicit Ledger(std::filesystem::path path) : path_(std::move(path)) {}

  /// Call it before a tracker gets `count` points, which may take the last room on the disk.
  void reserve(size_t count) const noexcept;

  /// A failure is ignored, since at worst a resumed run then repeats some points.
  void add(std::span<const uint64_t> fingerprints) const noexcept;

  /// In ascending order.
  [[nodiscard]] std::vector<uint64_t> read() const;

 private:
  std::filesystem::path path_;
};

/// Recognises what a resumed run computes again between its checkpoint and the point at which it had ended.
class RepeatFilter {
 public:
  RepeatFilter() = default;
  RepeatFilter(std::vector<uint64_t> fingerprints, bool keeps_later_points);

  /// Unless the tracker keeps later points, none of a series' is a repeat once it has had a new one.
  bool is_repeat(const Record& record);

 private:
  std::vector<uint64_t> fingerprints_;
  bool keeps_later_points_ = false;
  std::unordered_set<std::string> moved_on_;
};

}  // namespace lockstep::detail
