#pragma once

#include <memory>

#include <lockstep/handlers/monitor/events.h>
#include <lockstep/trackers/logger.h>

namespace lockstep::monitor {

/// While it lives, it logs what each Stat of rank 0 reports, under names such as "NAME.sum" and "NAME.count". A point's
/// step is the iteration of the engine to which this is attached, or else the number of that name's reports so far.
class ForwardStatistics {
 public:
  explicit ForwardStatistics(const Logger& logger);

  void attach_to(EngineBase& engine) &;

 private:
  struct Steps;

  std::shared_ptr<Steps> steps_;
  Subscription subscription_;
};

}  // namespace lockstep::monitor
