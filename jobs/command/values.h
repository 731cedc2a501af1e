#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include <lockstep/jobs/command/job_file.h>
#include <lockstep/jobs/job.h>

namespace lockstep::jobs {

/// What `setting` means for `key`. Throws an Error with only the reason if it does not suit.
Json value_for(const Key& key, const Setting& setting);

/// For true, yes and on, and their opposites.
std::optional<bool> truth_of(std::string text);

/// Whether `value` is a path of `key`'s, rather than a name or a share.
bool is_path_value(const Key& key, const Json& value);

/// Without the ":function" that may follow a Python file's name.
std::filesystem::path file_part(const std::string& path);

/// As a word of the command line would have it.
inline std::string word_for(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

}  // namespace lockstep::jobs
