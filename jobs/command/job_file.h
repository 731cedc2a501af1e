#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::jobs {

/// A key and its value, as they were written.
struct Setting {
  std::string key;
  std::string text;  ///< A list's items are joined by commas.
  bool is_list = false;
  bool is_null = false;
  std::string place;
  std::filesystem::path folder;  ///< Where a relative path starts.
  bool is_default = false;       ///< Whether a run has filled it in, and nobody has edited it.
};

/// Those of a job file's `text`, with dots in the names of nested keys. Throws, naming the line, for what is not one
/// YAML mapping of single values and lists.
std::vector<Setting> settings_in(std::string_view text, const std::filesystem::path& file);

}  // namespace lockstep::jobs
