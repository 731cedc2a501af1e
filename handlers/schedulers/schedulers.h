#pragma once

#include <lockstep/handlers/schedulers/discriminative.h>
#include <lockstep/handlers/schedulers/plateau.h>
#include <lockstep/handlers/schedulers/schedule.h>
#include <lockstep/handlers/schedulers/scheduler.h>
