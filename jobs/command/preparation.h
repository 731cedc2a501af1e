#pragma once

#include <optional>
#include <string>

#include <lockstep/jobs/command/run_lock.h>
#include <lockstep/jobs/job.h>

namespace lockstep::jobs {

/// Makes `out` the folder of this job, with its prepared/ and its job.yaml, and takes `lock` on it. It prepares only
/// what is not there yet. If the job has finished there, it says so, changes nothing, and leaves `lock` empty.
/// Throws for a mistake in the job, or if the folder holds what must not be lost.
void set_up_run(const Job& job, const std::string& token, std::optional<RunLock>& lock);

}  // namespace lockstep::jobs
