#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include <lockstep/core/file.h>
#include <lockstep/core/text.h>

namespace lockstep::detail {

/// A CSV file with a row of durations for each iteration, each written as soon as it is complete.
class IterationCsv {
 public:
  /// With `goes_on`, it adds to a file that has the same columns. Throws if the path cannot be written.
  IterationCsv(std::filesystem::path path, const std::vector<std::string>& columns, bool goes_on);

  void add(int64_t iteration, size_t column, Seconds duration);

  /// That iteration's step has run, so the earlier rows are complete.
  void note_step(int64_t epoch, int64_t iteration);

  /// Writes the last row. Time after the last step counts to it.
  void finish();

 private:
  void write_row(int64_t end);

  std::filesystem::path path_;
  Descriptor file_;
  size_t columns_;
  std::map<int64_t, std::vector<Seconds>> rows_;
  int64_t epoch_ = 0;
  int64_t iteration_ = 0;  ///< The latest with a step, or 0 once its row is written.
};

}  // namespace lockstep::detail
