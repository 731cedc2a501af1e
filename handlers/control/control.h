#pragma once

#include <lockstep/handlers/control/early_stopping.h>
#include <lockstep/handlers/control/history.h>
#include <lockstep/handlers/control/output_store.h>
#include <lockstep/handlers/control/rate_finder.h>
#include <lockstep/handlers/control/stop_on_nan.h>
#include <lockstep/handlers/control/time_limit.h>
#include <lockstep/handlers/control/weight_average.h>
