#include <lockstep/handlers/control/weight_average.h>

#include <algorithm>
#include <set>

#include <ATen/ops/_foreach_lerp.h>

#include <lockstep/distributed/step/step.h>
#include <lockstep/formats/weights.h>
#include <lockstep/handlers/checkpoint/run_state/placement.h>
#include <lockstep/handlers/schedulers/step_event.h>
#include <lockstep/torch_internals/tensors.h>

namespace lockstep {

using detail::fail;
using detail::own_values;

namespace {

at::Tensor first_average(const at::Tensor& weight) {
  const at::ScalarType type = c10::promoteTypes(weight.scalar_type(), at::kFloat);
  return detail::placed_like(weight, own_values(weight).to(type, /*non_blocking=*/false, /*copy=*/true));
}

/// A buffer that has changed its shape, as a cache does, keeps its own values.
void copy_if_alike(const at::Tensor& weight, const at::Tensor& values) {
  if (own_values(weight).sizes() == values.sizes()) detail::set_own_values(weight, values);
}

}  // namespace

WeightAverage::WeightAverage(DataParallelBase model, WeightAverageOptions options)
    : model_(std::move(model)), options_(std::move(options)) {
  static_cast<void>(decay());
  restart();
}

void WeightAverage::attach_to(EngineBase& trainer) & {
  // Before Started, whose handlers may already evaluate.
  trainer.hooks().after_restoring.emplace_back([this](EngineBase& running) {
    if (running.state().iteration == 0 || !has_history_) restart();
  });
  const Trigger when = options_.update ? *options_.update : detail::step_event(trainer, "WeightAverage", "update");
  trainer.on(when, "WeightAverage", [this] { update(); });

  trainer_ = &trainer.state();
  trainer.hooks().detail_at_inner_boundary.emplace_back(
      [this](const EngineBase& /*trainer*/, const EngineBase& inner, const EngineHooks::Boundary& boundary) {
        if (boundary.after == EngineHooks::Boundary::After::Iteration)
          had_averages_[&inner.state()] = displaced_.has_value();
      });
  trainer.hooks().detail_on_score.emplace_back([this](const State* source) { score_source_ = source; });
}

void WeightAverage::use_in(EngineBase& evaluator) & {
  had_averages_[&evaluator.state()] = true;
  const auto is_ours = std::make_shared<bool>(false);
  // A run that goes on after an interrupt fires no Started.
  evaluator.on(Event::Started | Event::GetBatchStarted, "WeightAverage", [this, is_ours] {
    if (displaced_) return;
    *is_ours = true;
    install();
  });
  evaluator.on(Event::Completed | Event::Interrupt | Event::ExceptionRaised, "WeightAverage", [this, is_ours] {
    if (std::exchange(*is_ours, false)) restore();
  });
}

TensorMap WeightAverage::averaged_weights() const {
  TensorMap weights;
  std::set<detail::TensorId> seen;
  for (const auto& [name, tensor] : model_.detail_step()->frozen()) seen.insert(detail::id_of(tensor));
  for (const auto& list :
       {model_.named_parameters(), options_.buffers ? model_.named_buffers() : std::vector<NamedTensor>()}) {
    for (const auto& [name, tensor] : list) {
      if ((tensor.is_floating_point() || tensor.is_complex()) && seen.insert(detail::id_of(tensor)).second)
        weights[name] = detail::distinct_elements(tensor, tensor);
    }
  }
  return weights;
}

std::optional<bool> WeightAverage::was_scored() const {
  if (score_source_ == trainer_ && trainer_ != nullptr) return false;
  if (const auto found = had_averages_.find(score_source_); found != had_averages_.end()) return found->second;
  if (!has_been_swapped_in_) return false;
  const bool all_had_them = std::ranges::all_of(had_averages_, [](const auto& entry) { return entry.second; });
  return all_had_them ? std::optional(true) : std::nullopt;
}

double WeightAverage::decay() const {
  const double share = options_.decay(updates_);
  if (share < 0 || share > 1)
    fail("WeightAverage's decay must be from 0 to 1, but is ", share, " at update ", updates_);
  return share;
}

void WeightAverage::restart() {
  check_not_installed("start a run");
  updates_ = 0;
  weights_ = averaged_weights();
  for (const auto& [name, weight] : weights_) averages_[name] = first_average(weight);
  if (averages_.empty()) fail("WeightAverage needs a model with floating-point weights that are not frozen");
}

void WeightAverage::update() {
  check_not_installed("update the average");
  if (options_.buffers) weights_ = averaged_weights();  // A module may replace its buffers.
  std::vector<at::Tensor> averages;
  std::vector<at::Tensor> weights;
  for (const auto& [name, weight] : weights_) {
    at::Tensor& average = averages_[name];
    if (!average.defined() || average.sizes() != weight.sizes()) average = first_average(weight);
    averages.push_back(own_values(average));
    weights.push_back(own_values(weight).to(average.scalar_type()));
  }
  if (model_.world().exact()) {
    // Separate operators round alike wherever in a share an element lies, which a fused one does not.
    const double step = 1 - decay();
    for (size_t i = 0; i < averages.size(); ++i) averages[i].add_(weights[i].sub(averages[i]).mul_(step));
  } else {
    at::_foreach_lerp_(averages, weights, 1 - decay());
  }
  ++updates_;
  has_history_ = true;
}

void WeightAverage::install() {
  check_not_installed("swap them in again");
  const TensorMap weights = averaged_weights();
  detail::await_readers(weights);  // Another rank may still be evaluating or saving them.
  TensorMap own;
  for (const auto& [name, weight] : weights) {
    own[name] = own_values(weight).clone();
    if (averages_.contains(name)) copy_if_alike(weight, own_values(averages_.at(name)));
  }
  displaced_ = std::move(own);
  has_been_swapped_in_ = true;
  if (options_.buffers) model_.sync_buffers();
}

void WeightAverage::restore() {
  const auto own = std::exchange(displaced_, std::nullopt);
  if (!own) return;
  const TensorMap weights = averaged_weights();
  try {
    // After an exception, the other ranks may not come.
    if (std::uncaught_exceptions() == 0 && !std::current_exception()) detail::await_readers(weights);
  } catch (const JobError&) {  // NOLINT(bugprone-empty-catch): a destructor calls this, and the next collective throws
  }
  for (const auto& [name, weight] : weights) copy_if_alike(weight, own->at(name));
}

void WeightAverage::check_not_installed(const char* action) const {
  if (displaced_) fail("cannot ", action, " while the averaged weights are in the model");
}

StateDict WeightAverage::state_dict() const {
  check_not_installed("take a checkpoint");
  StateDict state;
  state.set("updates", updates_);
  state.set("average", StateDict({.tensors = averages_}));
  if (const std::optional<bool> scored = was_scored(); scored.value_or(true))
    state.set(detail::kScoredMark, scored ? detail::kSurelyScored : "perhaps");
  return state;
}

void WeightAverage::load_state_dict(const StateDict& state) {
  TensorMap saved = state.get<StateDict>("average").contents().tensors;
  TensorMap averages = averages_;
  // The saved run may have frozen other parameters, and formats 1 and 2 have the frozen ones too.
  for (const auto& [name, parameter] : model_.named_parameters()) {
    if (!weights_.contains(name)) {
      saved.erase(name);
    } else if (!saved.contains(name)) {
      averages.erase(name);  // The next update starts it, since the model may not have been loaded yet.
    } else if (!averages.contains(name)) {
      averages[name] = first_average(weights_.at(name));
    }
  }
  for (const auto& [name, buffer] : model_.named_buffers()) {
    if (averages.contains(name) && saved.contains(name))
      averages[name] = averages[name].new_empty(saved.at(name).sizes());
  }
  detail::copy_by_name(averages, saved, "the saved average");
  averages_ = std::move(averages);
  updates_ = state.get<int64_t>("updates");
  has_history_ = true;
}

}  // namespace lockstep
