#include <lockstep/jobs/training/record.h>

#include <algorithm>
#include <cmath>

#include <ATen/ops/zeros.h>

namespace lockstep::jobs {
namespace {

constexpr int64_t kMostPointsOfCurve = 500;

}  // namespace

void Record::watch(SupervisedEngine& trainer, int64_t steps) {
  trainer_ = &trainer.state();
  steps_in_point_ = (steps - 1) / kMostPointsOfCurve + 1;
  loss_sums_ = at::zeros({(steps - 1) / steps_in_point_ + 1}, at::dtype(at::kDouble).device(trainer.world()->device()));
  trainer.track("record", *this);
  trainer.time_iterations();
  trainer.on(Event::Started, "Record", [this] { started_ = Clock::now(); });
  trainer.on(Event::IterationCompleted, "Record", [this](SupervisedEngine& running) {
    if (const at::Tensor& loss = running.output().loss; loss.defined())
      loss_sums_[(trainer_->iteration - 1) / steps_in_point_].add_(loss);
  });
}

void Record::add_validation(const State& evaluation) {
  Json point{{"step", trainer_->iteration}, {"epoch", trainer_->epoch}};
  for (const auto& [name, value] : evaluation.metrics)
    point[name] = std::isfinite(value) ? Json(static_cast<double>(value)) : Json();
  validating_ += evaluation.times.run;
  validations_.push_back(std::move(point));
}

bool Record::has_validated(int64_t step) const {
  return !validations_.empty() && validations_.back().at("step") == step;
}

Json Record::scores_at(int64_t step) const {
  for (Json point : validations_) {
    if (point.at("step") != step) continue;
    for (const char* place : {"step", "epoch"}) point.erase(place);
    return point;
  }
  return {};
}

bool Record::take_latest_if_better() {
  const auto badness = [](const Json& point) {
    const auto number = [&](const char* name, double otherwise) {
      return point.value(name, Json()).is_number() ? point[name].get<double>() : otherwise;
    };
    return std::pair(-number("accuracy", 0), number("loss", INFINITY));
  };
  const bool is_better = best_.is_null() || badness(validations_.back()) < badness(best_);
  if (is_better) best_ = validations_.back();
  return is_better;
}

void Record::set_best(int64_t step) {
  for (const Json& point : validations_) {
    if (point.at("step") == step) best_ = point;
  }
}

Json Record::curves(const Schedule& learning_rate) const {
  const at::Tensor sums = loss_sums_.cpu();
  Json training = Json::array();
  for (int64_t first = 0; first < trainer_->iteration; first += steps_in_point_) {
    const int64_t last = std::min(first + steps_in_point_, trainer_->iteration);
    const double mean = sums[first / steps_in_point_].item<double>() / static_cast<double>(last - first);
    training.push_back(
        {{"step", last}, {"loss", std::isfinite(mean) ? Json(mean) : Json()}, {"lr", learning_rate(last - 1)}});
  }
  return {{"training", training}, {"validation", validations_}};
}

Json Record::seconds() const {
  const Times& times = trainer_->times;
  const std::pair<const char*, Seconds> parts[] = {
      {"starting", started_ - made_},
      {"loading", times.fetch},
      {"computing", times.iterations - times.fetch},
      {"validating", validating_},
      {"saving", Clock::now() - started_ - times.iterations - validating_}};
  Json totals;
  for (const auto& [name, time] : parts) totals[name] = earlier_seconds_.value(name, 0.0) + std::max(time.count(), 0.0);
  return totals;
}

StateDict Record::state_dict() const {
  StateDict state;
  state.set("loss_sums", loss_sums_);
  state.set("validations", validations_.dump());
  state.set("seconds", seconds().dump());
  return state;
}

void Record::load_state_dict(const StateDict& state) {
  loss_sums_.copy_(state.get<at::Tensor>("loss_sums"));
  validations_ = Json::parse(state.get<std::string>("validations"));
  earlier_seconds_ = Json::parse(state.get<std::string>("seconds"));
}

}  // namespace lockstep::jobs
