#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/trackers/formats/append_file.h>

namespace lockstep::detail {

/// A `.wandb` file: records in checksummed chunks, within blocks of 32 KiB.
class WandbFile {
 public:
  /// An existing file is cut before the first record that is damaged, or for which `keep` is false.
  WandbFile(const std::filesystem::path& path, const std::function<bool(std::string_view record)>& keep);

  void append(const std::vector<std::string>& records);

 private:
  AppendFile file_;
};

}  // namespace lockstep::detail
