#pragma once

// All of Lockstep's public interface, included as <lockstep/lockstep.h>. It leaves out LibTorch's slow headers.

#include <lockstep/core/file.h>
#include <lockstep/core/log.h>
#include <lockstep/core/version.h>
#include <lockstep/core/weights.h>
#include <lockstep/distributed/differentiable.h>
#include <lockstep/distributed/optim/adam.h>
#include <lockstep/distributed/optim/adamw.h>
#include <lockstep/distributed/optim/lion.h>
#include <lockstep/distributed/optim/muon.h>
#include <lockstep/distributed/optim/sgd.h>
#include <lockstep/distributed/run.h>
#include <lockstep/engine/autocast.h>
#include <lockstep/engine/data/data_loader.h>
#include <lockstep/engine/data/idx.h>
#include <lockstep/engine/dataflow/benchmark.h>
#include <lockstep/engine/predict.h>
#include <lockstep/engine/supervised.h>
#include <lockstep/handlers/best_checkpoint.h>
#include <lockstep/handlers/checkpointer.h>
#include <lockstep/handlers/control/control.h>
#include <lockstep/handlers/defaults.h>
#include <lockstep/handlers/loggers/loggers.h>
#include <lockstep/handlers/metrics/metrics.h>
#include <lockstep/handlers/monitor/monitor.h>
#include <lockstep/handlers/profiling/profiling.h>
#include <lockstep/handlers/progress_bar.h>
#include <lockstep/handlers/schedulers/schedulers.h>
#include <lockstep/models/exported_model.h>
