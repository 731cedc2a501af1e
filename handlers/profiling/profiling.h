#pragma once

#include <lockstep/handlers/profiling/throughput.h>
#include <lockstep/handlers/profiling/time_profiler.h>
#include <lockstep/handlers/profiling/timeline.h>
#include <lockstep/handlers/profiling/timer.h>
