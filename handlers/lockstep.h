#pragma once

// All of Lockstep's public interface, included as <lockstep/lockstep.h>. It leaves out LibTorch's slow headers.

#include <lockstep/core/file.h>
#include <lockstep/core/log.h>
#include <lockstep/core/version.h>
#include <lockstep/core/weights.h>
#include <lockstep/distributed/optim/adamw.h>
#include <lockstep/distributed/optim/sgd.h>
#include <lockstep/distributed/run.h>
#include <lockstep/engine/data/data_loader.h>
#include <lockstep/engine/data/idx.h>
#include <lockstep/engine/supervised.h>
#include <lockstep/handlers/checkpointer.h>
#include <lockstep/handlers/loggers/loggers.h>
#include <lockstep/handlers/metrics/accuracy.h>
#include <lockstep/handlers/metrics/loss.h>
#include <lockstep/handlers/monitor/monitor.h>
#include <lockstep/handlers/profiling/throughput.h>
#include <lockstep/handlers/progress_bar.h>
