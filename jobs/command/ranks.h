#pragma once

#include <lockstep/distributed/options.h>
#include <lockstep/jobs/task.h>

namespace lockstep::jobs {

WorldOptions world_options_of(const Job& job);

/// The GPUs here that the job would use. Throws if its `device` or its `ranks` ask for more.
int gpus_for(const Job& job);

/// How many ranks to start on this machine for a job that has its defaults.
int ranks_for(const Job& job, const Prepared& prepared);

}  // namespace lockstep::jobs
