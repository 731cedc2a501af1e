#pragma once

#include <lockstep/launch/supervisor.h>

// A job whose nodes come and go. The launcher at the endpoint is its *coordinator*, and alone decides who takes part in
// each attempt. The others are *members*. Every change ends the ranks, and starts new ones from the last checkpoint.
//
// Both functions return the launcher's exit status.

namespace lockstep::launch {

int run_elastic_job(const Options& options, Attempt attempt);

int coordinate(const Options& options, detail::Descriptor listener, Attempt attempt);

}  // namespace lockstep::launch
