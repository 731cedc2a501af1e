#pragma once

#include <lockstep/handlers/monitor/events.h>
#include <lockstep/handlers/monitor/wait_counter.h>
