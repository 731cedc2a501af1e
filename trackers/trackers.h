#pragma once

#include <lockstep/trackers/forward_statistics.h>
#include <lockstep/trackers/log_handlers.h>
#include <lockstep/trackers/logger.h>
#include <lockstep/trackers/tracker.h>
