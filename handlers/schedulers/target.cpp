#include <lockstep/handlers/schedulers/target.h>

namespace lockstep::detail {

void SchedulerTarget::bind(const EngineBase& engine) {
  if (optimizer_ == nullptr) optimizer_ = engine.optimizer();
  if (optimizer_ == nullptr)
    fail("a scheduler was attached to an engine with no optimizer. Attach it to the trainer, or set its 'optimizer'");
  static_cast<void>(read());
}

std::optional<size_t> SchedulerTarget::index_of(size_t group) const {
  if (!only_group_) return group;
  return group == only_group_ ? std::optional<size_t>(0) : std::nullopt;
}

std::vector<double> SchedulerTarget::read() const {
  std::vector<double> values(size());
  for (size_t index = 0; index < values.size(); ++index) values[index] = optimizer_->option(group(index), option_);
  return values;
}

void SchedulerTarget::write(const std::vector<double>& values) const {
  for (size_t index = 0; index < values.size(); ++index) optimizer_->set_option(group(index), option_, values[index]);
}

void SchedulerTarget::record(const std::vector<double>& values, State& state) const {
  if (!history_.empty()) state.parameter_history[history_].push_back(values);
}

}  // namespace lockstep::detail
