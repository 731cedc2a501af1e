#include <lockstep/handlers/schedulers/target.h>

namespace lockstep::detail {

void SchedulerTarget::bind(const EngineBase& engine) {
  if (optimizer_ == nullptr) optimizer_ = engine.optimizer();
  if (optimizer_ == nullptr)
    fail("a scheduler was attached to an engine with no optimizer. Attach it to the trainer, or set its 'optimizer'");
  static_cast<void>(read());
}

std::vector<double> SchedulerTarget::read() const {
  std::vector<double> values(size());
  for (size_t index = 0; index < values.size(); ++index) values[index] = optimizer_->option(group(index), option_);
  return values;
}

void SchedulerTarget::write(const std::vector<double>& values, State& state) const {
  for (size_t index = 0; index < values.size(); ++index) optimizer_->set_option(group(index), option_, values[index]);
  if (!history_.empty()) state.parameter_history[history_].push_back(values);
}

}  // namespace lockstep::detail
