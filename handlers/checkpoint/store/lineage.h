#pragma once

#include <compare>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include <lockstep/core/text.h>

namespace lockstep::detail {

/// Tells which of several folders on different nodes has the latest checkpoints of a run. Their iterations cannot,
/// since a user may have gone back to an earlier one, or started afresh.
struct Lineage {
  std::string run;  ///< A later run's sorts later.

  /// When a job last started on it, in milliseconds, and whatever the clocks later than the start that it resumed.
  int64_t start = 0;

  /// That of the latest save, whose checkpoint a user may have removed since.
  int64_t iteration = 0;

  auto operator<=>(const Lineage&) const = default;

  /// For rank 0, when a job starts in `folder`. One without checkpoints begins a new run. It is recorded there if the
  /// run `has_copies` or has ever had, and otherwise there is none. A new run `is_tentative` if the job would rather
  /// have resumed one.
  static std::optional<Lineage> note_start(const std::filesystem::path& folder, bool has_copies, bool is_tentative);

  /// Whether the run was begun so, and not longer ago than `patience`.
  [[nodiscard]] bool is_still_tentative(Seconds patience) const;

  [[nodiscard]] std::string text() const;
  static std::optional<Lineage> parse(const std::string& text);

  /// Nothing for a folder whose checkpoints have never had copies.
  static std::optional<Lineage> read(const std::filesystem::path& folder);
  void write(const std::filesystem::path& folder) const;
};

}  // namespace lockstep::detail
