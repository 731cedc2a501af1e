#pragma once

#include <lockstep/distributed/world.h>
#include <lockstep/jobs/command/run_lock.h>
#include <lockstep/jobs/job.h>

namespace lockstep::jobs {

inline constexpr const char* kPreparationLabel = "the job's preparation";

/// Runs `work` on this rank, for however long it takes, while any rank that is done sleeps. It calls no collective. If
/// it throws an Error on any rank, all throw the first as a SharedError. A collective.
void run_patiently(const World& ranks, const std::function<void()>& work);

/// `set_up_run` for ranks that a launcher has started. Rank 0 prepares, and sends prepared/ to the nodes that do not
/// see its folder. Returns false if the job has finished, and throws a mistake on all ranks as a SharedError.
bool set_up_run_jointly(const World& world, const Job& job, std::optional<RunLock>& lock);

}  // namespace lockstep::jobs
