#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <lockstep/jobs/task.h>

namespace lockstep::jobs {

/// Writes the job's model for these classes into `folder`. It returns its facts, with a Preprocessing as
/// `preprocessing`. A .pt2 file needs no Python.
Json prepare_image_model(const Job& job, const std::vector<std::string>& classes, const std::filesystem::path& folder,
                         const Python& python);

}  // namespace lockstep::jobs
