#include <lockstep/trackers/forward_statistics.h>

#include <atomic>
#include <map>

#include <lockstep/engine/engine_base.h>

namespace lockstep::monitor {

struct ForwardStatistics::Steps {
  static constexpr int64_t kNoEngine = -1;

  /// A copy of the engine's, since a Stat may report from any thread.
  std::atomic<int64_t> iteration = kNoEngine;
  std::map<std::string, int64_t> reports;

  int64_t next(const std::string& name) {
    const int64_t present = iteration;
    return present == kNoEngine ? ++reports[name] : present;
  }
};

ForwardStatistics::ForwardStatistics(const Logger& logger)
    : steps_(std::make_shared<Steps>()), subscription_([logger, steps = steps_](const Event& event) {
        if (event.name != "torch.monitor.Stat") return;
        for (const auto& [name, value] : event.data) {
          if (const auto* real = std::get_if<double>(&value)) logger.log_scalar(name, *real, steps->next(name));
          if (const auto* integer = std::get_if<int64_t>(&value))
            logger.log_scalar(name, static_cast<double>(*integer), steps->next(name));
        }
      }) {}

void ForwardStatistics::attach_to(EngineBase& engine) & {
  steps_->iteration = engine.state().iteration;
  engine.on(lockstep::Event::Started | lockstep::Event::IterationStarted, "ForwardStatistics",
            [steps = steps_](const EngineBase& running) { steps->iteration = running.state().iteration; });
}

}  // namespace lockstep::monitor
