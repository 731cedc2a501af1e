#pragma once

#include <string>
#include <utility>
#include <vector>

#include <lockstep/jobs/command/job_file.h>
#include <lockstep/jobs/job.h>

namespace lockstep::jobs {

const std::vector<Key>& common_keys();

/// Each task's name and own keys. The parser knows nothing else of tasks.
const std::vector<std::pair<std::string, std::vector<Key>>>& keys_by_task();

/// Throws that `setting` is none of `keys`, with the likeliest reason.
[[noreturn]] void refuse_unknown_key(const Setting& setting, const std::vector<Key>& keys);

/// The table for --help. Without a task's name, it has the keys of all tasks.
std::string describe_keys(const std::string& task);

}  // namespace lockstep::jobs
