#pragma once

#include <lockstep/handlers/loggers/log_handlers.h>
#include <lockstep/handlers/loggers/logger.h>
#include <lockstep/handlers/loggers/tracker.h>
