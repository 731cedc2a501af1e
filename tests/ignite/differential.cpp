// Answers the cases that the Python tests beside it also put to Ignite or PyTorch: a JSON list in, and one out.

#include <fstream>
#include <ranges>

#include <ATen/ops/tensor.h>
#include <nlohmann/json.hpp>

#include <lockstep/lockstep.h>

namespace lockstep {
namespace {

using Json = nlohmann::json;

template <class Value>
std::optional<Value> optional_at(const Json& object, const char* key) {
  return object.contains(key) && !object[key].is_null() ? std::optional(object[key].get<Value>()) : std::nullopt;
}

at::Tensor tensor_of(const Json& given) {
  return at::tensor(given.at("values").get<std::vector<double>>(), at::kDouble)
      .view(given.at("shape").get<std::vector<int64_t>>())
      .to(given.at("whole").get<bool>() ? at::kLong : at::kFloat);
}

Json json_of(const at::Tensor& tensor) {
  if (tensor.dim() == 0) return tensor.item<double>();
  Json rows = Json::array();
  for (const at::Tensor& row : tensor.unbind()) rows.push_back(json_of(row));
  return rows;
}

Trigger trigger_of(const Json& given) {
  for (const Event& event :
       {Event::Started, Event::EpochStarted, Event::GetBatchStarted, Event::GetBatchCompleted, Event::IterationStarted,
        Event::IterationCompleted, Event::EpochCompleted, Event::Completed, Event::DataExhausted, Event::Terminate,
        Event::TerminateSingleEpoch, Event::Interrupt}) {
    if (event.name() != given.at("event").get<std::string>()) continue;
    Trigger trigger = event;
    if (given.contains("once")) trigger = trigger.once(given["once"].get<std::vector<int64_t>>());
    if (given.contains("every")) trigger = trigger.every(given["every"]);
    if (given.contains("after")) trigger = trigger.after(given["after"]);
    if (given.contains("before")) trigger = trigger.before(given["before"]);
    return trigger;
  }
  detail::fail("there is no event ", given.dump());
}

Json trace_events(const World& world, const Json& given) {
  Json trace = Json::array();
  Engine<int64_t> engine(world, [&](int64_t batch) { trace.push_back({"step", batch}); });
  for (const auto& [name, alternatives] : given.at("handlers").items()) {
    Triggers triggers = trigger_of(alternatives.at(0));
    for (size_t index = 1; index < alternatives.size(); ++index) triggers = triggers | trigger_of(alternatives[index]);
    engine.on(triggers,
              [&, label = name] { trace.push_back({label, engine.state().epoch, engine.state().iteration}); });
  }
  bool is_interrupted = false;
  engine.on(Event::Interrupt, [&] { is_interrupted = true; });
  for (const Json& stop : given.at("stops")) {
    engine.on(trigger_of(stop), [&, call = stop.at("call").get<std::string>()] {
      if (call == "terminate") engine.terminate();
      if (call == "terminate_epoch") engine.terminate_epoch();
      if (call == "interrupt") engine.interrupt();
    });
  }

  const RunOptions limits{optional_at<int64_t>(given, "max_epochs"), optional_at<int64_t>(given, "max_iters"),
                          optional_at<int64_t>(given, "epoch_length")};
  const auto run = [&](auto data) {
    do {
      engine.run(data, limits);
    } while (std::exchange(is_interrupted, false));
  };
  const auto batches = std::views::iota(int64_t{0}, given.at("batches").get<int64_t>());
  if (given.at("sized")) {
    run(batches);
  } else {
    run(batches | std::views::filter([](int64_t /*batch*/) { return true; }));
  }
  return trace;
}

Schedule schedule_of(const Json& given) {
  const std::string kind = given.at("kind");
  if (kind == "concatenated") {
    Schedule whole = schedule_of(given.at("parts").at(0));
    int64_t step = 0;
    for (size_t index = 0; index < given.at("durations").size(); ++index)
      whole = whole.then_at(step += given["durations"][index].get<int64_t>(), schedule_of(given["parts"][index + 1]));
    return whole;
  }
  if (kind == "warm_up") return schedule_of(given.at("then")).with_warm_up(given.at("steps"), given.at("start"));
  if (kind == "warm_up_cosine")
    return Schedule::warm_up_cosine(given.at("peak"), given.at("warm_up_steps"), given.at("steps"), given.at("end"));
  if (kind == "piecewise_linear") return Schedule::piecewise_linear(given.at("points"));
  if (kind == "linear") return Schedule::linear(given.at("start"), given.at("end"), given.at("steps"));
  if (kind == "exponential") return Schedule::exponential(given.at("start"), given.at("factor"));
  if (kind == "step") return Schedule::step(given.at("start"), given.at("factor"), given.at("period"));
  if (kind == "multi_step") return Schedule::multi_step(given.at("start"), given.at("factor"), given.at("milestones"));
  if (kind == "one_cycle") {
    return Schedule::one_cycle({given.at("peak"), given.at("steps"), optional_at<double>(given, "start"),
                                optional_at<double>(given, "end"), given.at("rise"), given.at("linear"),
                                given.at("three_phase")});
  }
  const std::map<std::string, Schedule (*)(const CycleOptions&)> cyclical{
      {"linear_cyclical", Schedule::linear_cyclical},
      {"sawtooth", Schedule::sawtooth},
      {"cosine_cyclical", Schedule::cosine_cyclical}};
  return cyclical.at(kind)({given.at("start"), given.at("end"), given.at("steps"), given.at("steps_factor"),
                            given.at("start_factor"), given.at("end_factor"), given.at("warm_up_steps")});
}

/// A module of so many single weights.
struct Weights {
  explicit Weights(size_t count) {
    for (size_t index = 0; index < count; ++index)
      list.push_back({std::to_string(index), at::tensor({0.0}, at::kDouble).requires_grad_()});
  }

  [[nodiscard]] std::vector<NamedTensor> named_parameters() const { return list; }
  [[nodiscard]] static std::vector<NamedTensor> named_buffers() { return {}; }
  [[nodiscard]] static std::vector<Weights> children() { return {}; }
  [[nodiscard]] static bool is_training() { return true; }
  static void train(bool /*on*/) {}
  static void to(at::Device /*device*/) {}

  std::vector<NamedTensor> list;
};

/// An engine of the case's length, and an optimizer with the case's rates.
struct Idle {
  Idle(const World& world, const Json& given)
      : model(world, Weights(given.at("rates").size())),
        optimizer(model, groups_of(given.at("rates"))),
        engine(world, [](int /*batch*/) {}),
        steps(given.at("steps")) {
    engine.set_optimizer(optimizer);
  }

  [[nodiscard]] std::vector<ParameterGroup<SGDOptions>> groups_of(const Json& rates) const {
    std::vector<ParameterGroup<SGDOptions>> groups;
    for (const at::Tensor& weight : model.parameters()) groups.push_back({{weight}, {.lr = rates.at(groups.size())}});
    return groups;
  }

  const State& run() { return engine.run(std::vector{0}, {.max_epochs = steps}); }

  Objective objective_of(const Json& given) {
    return {[&] { return given.at("scores").at(engine.state().epoch - 1).get<double>(); }, given.at("minimize")};
  }

  DataParallel<Weights> model;
  SGD optimizer;
  Engine<int> engine;
  int64_t steps;
};

Json follow_schedules(const World& world, const Json& given) {
  Idle idle(world, given);
  std::vector<Schedule> schedules;
  for (const Json& schedule : given.at("schedules")) schedules.push_back(schedule_of(schedule));
  const SchedulerOptions options{.relative = given.value("relative", false), .history = "lr"};
  idle.engine.attach(schedules.size() == 1 ? Scheduler(schedules[0], options)
                                           : Scheduler::per_group(schedules, options));
  return idle.run().parameter_history.at("lr");
}

Json reduce_on_plateau(const World& world, const Json& given) {
  Idle idle(world, given);
  idle.engine.attach(ReduceOnPlateau(idle.objective_of(given), {.factor = given.at("factor"),
                                                                .patience = given.at("patience"),
                                                                .margin = given.at("margin"),
                                                                .relative = given.at("relative"),
                                                                .cooldown = given.at("cooldown"),
                                                                .least_rate = given.at("least_rate"),
                                                                .history = "lr"}));
  return idle.run().parameter_history.at("lr");
}

Json stop_early(const World& world, const Json& given) {
  Idle idle(world, given);
  const EarlyStopping& stopping =
      idle.engine.attach(EarlyStopping(idle.objective_of(given), {given.at("patience"), given.at("margin"),
                                                                  given.at("relative"), given.at("cumulative")}));
  const int64_t epochs = idle.run().epoch;
  return {epochs, stopping.best().value()};
}

Json average_weights(const World& world, const Json& given) {
  Idle idle(world, given);
  const at::Tensor weight = idle.model.parameters().front().detach();
  idle.engine.on(Event::IterationStarted,
                 [&] { weight.fill_(given.at("scores").at(idle.engine.state().epoch - 1).get<double>()); });
  WeightAverage& average = idle.engine.attach(WeightAverage(idle.model, {.decay = given.at("decay").get<double>()}));
  idle.run();
  const auto swap = average.swap_in();
  return weight.item<double>();
}

using Scorer = Engine<std::pair<at::Tensor, at::Tensor>, std::pair<at::Tensor, at::Tensor>>;

std::unique_ptr<MetricBase> metric_of(const Json& given) {
  const std::map<std::string, Averaging> averagings{{"none", Averaging::None},
                                                    {"macro", Averaging::Macro},
                                                    {"weighted", Averaging::Weighted},
                                                    {"micro", Averaging::Micro},
                                                    {"samples", Averaging::Samples}};
  ClassScoreOptions options{.without_class = optional_at<int64_t>(given, "without_class"),
                            .multilabel = given.value("multilabel", false)};
  if (const auto average = optional_at<std::string>(given, "average")) options.average = averagings.at(*average);
  const double beta = given.value("beta", 1.0);

  std::unique_ptr<MetricBase> chosen;
  const auto offer = [&]<class Kind>(const char* name, Kind metric) {
    if (given.at("metric") == name) chosen = std::make_unique<Kind>(std::move(metric));
  };
  offer("Accuracy", Accuracy({.multilabel = options.multilabel}));
  offer("TopKAccuracy", TopKAccuracy(given.value("k", 1)));
  offer("Precision", PrecisionScore(options));
  offer("Recall", RecallScore(options));
  offer("FBeta", FBetaScore(beta, options));
  offer("IoU", IoU(options));
  offer("Dice", Dice(options));
  offer("ClassificationReport", ClassificationReport(beta, {.multilabel = options.multilabel}));
  offer("ConfusionMatrix", ConfusionMatrix({given.value("normalize", ConfusionMatrixOptions::Normalize::None)}));
  offer("RocAuc", RocAuc());
  offer("AveragePrecision", AveragePrecision());
  offer("MeanAbsoluteError", MeanAbsoluteError());
  offer("MeanSquaredError", MeanSquaredError());
  offer("RootMeanSquaredError", RootMeanSquaredError());
  offer("R2Score", R2Score());
  offer("Loss", Loss(cross_entropy));
  offer("Perplexity", Perplexity());
  offer("Average", Average());
  offer("RunningAverage", RunningAverage(Accuracy(), given.value("alpha", 1.0)));
  offer("DerivedMetric",
        DerivedMetric([](double accuracy, const MetricValue& recall) { return recall.tensor().mul(2).sub(accuracy); },
                      Accuracy(), RecallScore()));
  if (!chosen) detail::fail("there is no metric ", given.at("metric").dump());
  return chosen;
}

/// Every value that the metric publishes in two epochs. Each batch says where it is cut for three ranks.
Json measure(const World& world, const Json& given) {
  std::vector<std::pair<at::Tensor, at::Tensor>> batches;
  for (const Json& batch : given.at("batches")) {
    const auto own = [&](const char* key) {
      const at::Tensor whole = tensor_of(batch.at(key));
      return world.size() == 1 ? whole : whole.tensor_split(batch.at("cuts").get<std::vector<int64_t>>())[world.rank()];
    };
    batches.emplace_back(own("predictions"), own("targets"));
  }
  const std::map<std::string, std::optional<MetricUsage>> usages{
      {"default", std::nullopt},
      {"batch", MetricUsage::per_batch()},
      {"filtered", MetricUsage{.update = Event::IterationCompleted.every(2)}},
      {"running", MetricUsage::running()}};

  Scorer engine(world, [](const auto& batch) { return batch; });
  const std::unique_ptr<MetricBase> metric = metric_of(given);
  metric->attach_to(engine, "value", usages.at(given.at("usage")));
  Json values = Json::array();
  engine.on(Event::IterationCompleted | Event::EpochCompleted, [&] {
    if (const auto published = engine.state().metrics.extract("value"))
      values.push_back(json_of(published.mapped().tensor()));
  });
  engine.run(batches, {.max_epochs = 2});
  return values;
}

const std::map<std::string, Json (*)(const World&, const Json&)> kTopics{
    {"events", trace_events}, {"schedules", follow_schedules}, {"plateau", reduce_on_plateau},
    {"stopping", stop_early}, {"average", average_weights},    {"metrics", measure}};

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  std::string topic;
  std::filesystem::path folder;
  lockstep::Flags flags;
  flags.add("--topic", topic, "");
  flags.add("--folder", folder, "Holds cases.json, and gets answers-RANK.json");
  return lockstep::run(argc, argv, flags, [&](const lockstep::World& world) {
    lockstep::log::set_level(lockstep::log::Level::Error);
    lockstep::Json answers = lockstep::Json::array();
    for (const lockstep::Json& given : lockstep::Json::parse(std::ifstream(folder / "cases.json")))
      answers.push_back(lockstep::kTopics.at(topic)(world, given));
    lockstep::write_file(folder / lockstep::detail::concat("answers-", world.rank(), ".json"), answers.dump());
  });
}
