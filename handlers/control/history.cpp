#include <lockstep/handlers/control/history.h>

#include <ranges>

namespace lockstep {

using detail::fail;

void History::attach_to(EngineBase& engine) & {
  state_ = &engine.state();
  EngineHooks& hooks = engine.hooks();
  // Before Started, whose handlers may run a watched evaluator.
  hooks.before_run.emplace_back([this](EngineBase& running) {
    if (running.state().iteration == 0) series_.clear();
  });
  // Once for the handlers that follow, and again after all of them but before a checkpoint.
  engine.on(Event::EpochCompleted, "History", [this] { record(*state_, ""); });
  hooks.at_boundary.emplace(
      hooks.at_boundary.begin(), [this](EngineBase& running, const EngineHooks::Boundary& boundary) {
        // A run that ends before an epoch's first iteration still holds the metrics of the epoch before.
        const bool ends_within_epoch =
            boundary.after == EngineHooks::Boundary::After::Run && running.state().iteration_in_epoch > 0;
        if (boundary.after == EngineHooks::Boundary::After::Epoch || ends_within_epoch) record(running.state(), "");
      });
}

void History::watch(EngineBase& evaluator, const std::string& prefix) & {
  if (state_ == nullptr) fail("attach a History to its trainer before it watches an evaluator");
  evaluator.on(Event::Completed, "History",
               [this, prefix](EngineBase& running) { record(running.state(), prefix + '/'); });
}

void History::record(const State& source, const std::string& prefix) {
  for (const auto& [name, value] : source.metrics) series_[prefix + name][state_->epoch] = value;
}

const History::Series& History::at(const std::string& metric) const {
  const auto found = series_.find(metric);
  if (found == series_.end())
    fail("the History has no metric ", quote(metric), ". It has [", detail::join(std::views::keys(series_)), ']');
  return found->second;
}

StateDict History::state_dict() const {
  StateDict state;
  for (const auto& [name, series] : series_) {
    for (const auto& [epoch, value] : series) state.set(detail::concat(epoch, '.', name), value.tensor());
  }
  return state;
}

void History::load_state_dict(const StateDict& state) {
  series_.clear();
  for (const auto& [key, value] : state.contents().tensors) {
    const size_t dot = key.find('.');
    const auto epoch = detail::parse_integer(key.substr(0, dot));
    if (!epoch || dot == std::string::npos) fail(quote(key), " is not an epoch and a metric's name");
    series_[key.substr(dot + 1)][*epoch] = value;
  }
}

}  // namespace lockstep
