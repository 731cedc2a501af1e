#include <lockstep/core/log.h>
#include <lockstep/handlers/best_checkpoint.h>
#include <lockstep/handlers/defaults.h>
#include <lockstep/handlers/prebuilt.h>
#include <lockstep/jobs/run_folder.h>
#include <lockstep/jobs/training/examination.h>
#include <lockstep/jobs/training/recipe.h>
#include <lockstep/jobs/training/record.h>
#include <lockstep/jobs/training/training.h>
#include <lockstep/trackers/log_handlers.h>

namespace lockstep::jobs {
namespace {

/// Fired when a validation is the best so far.
const Event kImproved("Improved");

/// Each epoch ends with a validation, unless epochs are both many and short.
int64_t epochs_between_validations(int64_t steps, int64_t steps_in_epoch) {
  constexpr int64_t kEnoughValidations = 25;
  constexpr int64_t kLongEpoch = 100;
  return std::max<int64_t>(std::min(steps / kEnoughValidations, kLongEpoch) / steps_in_epoch, 1);
}

Checkpointer checkpointer_of(const Job& job, const State& trainer) {
  // Each improvement beats all before it, so its step serves as its score.
  const KeepBest best{.score = [&trainer] { return static_cast<double>(trainer.iteration); }, .when = kImproved};
  return Checkpointer({.folder = RunFolder{job.path("out")}.checkpoints(),
                       .resume = true,
                       .every_iterations = job.find<int64_t>("checkpoint_every"),
                       .every = std::chrono::minutes(10),
                       .at_end = false,  // The last validation asks for that one.
                       .keep_best = best});
}

/// 0 if there is none, as when it was damaged, or lost with a node.
int64_t step_of_best_checkpoint(const World& world, const Job& job) {
  std::optional<ScoredCheckpoint> best;
  if (world.rank() == 0) best = best_checkpoint(RunFolder{job.path("out")}.checkpoints());
  return world.broadcast(best ? best->iteration : 0);
}

void log_to_trackers(const Job& job, SupervisedEngine& trainer, SupervisedEngine& evaluator) {
  const std::filesystem::path out = job.path("out");
  const Logger logger(*trainer.world(),
                      {.folder = out, .trackers = job.get<std::string>("log"), .run_name = out.filename()});
  RunParameters parameters;
  for (const auto& [key, value] : job.values().items()) {
    parameters[key] = value.is_boolean()          ? RunParameter(value.get<bool>())
                      : value.is_number_integer() ? RunParameter(value.get<int64_t>())
                      : value.is_number()         ? RunParameter(value.get<double>())
                                                  : RunParameter(value.get<std::string>());
  }
  logger.log_parameters(parameters);
  log_training(logger, trainer, evaluator);
}

/// Takes every step, and leaves the model with its best weights. Returns what the summary says of the steps.
Json fit(const Job& job, const Prepared& prepared, const Model& model, const Criterion& criterion,
         const DataLoader<Batch>& training, const DataLoader<Batch>& validation, Record& record) {
  const int64_t steps = count_steps(job, training.size());
  const Schedule schedule = schedule_of(job, steps);
  const std::unique_ptr<Optimizer> optimizer = optimizer_of(job, prepared, model);
  const auto clip = job.get<double>("clip");
  SupervisedEngine trainer = criterion.trainer(model, *optimizer,
                                               {.max_grad_norm = clip > 0 ? std::optional(clip) : std::nullopt,
                                                .precision = parse_precision(job.get<std::string>("precision")),
                                                .keeps_predictions = false});
  // In any precision of training, the model's own library will run it in float32.
  SupervisedEngine evaluator = criterion.evaluator(model, {});
  evaluator.attach(ProgressBar({.description = "Validation"}));

  const State& state = trainer.state();
  record.watch(trainer, steps);
  trainer.attach(Scheduler(schedule, {.relative = true}));
  trainer.attach(checkpointer_of(job, state));
  const int64_t period = epochs_between_validations(steps, training.size());
  trainer.attach(ProgressBar({.close = period > 1 ? Event::Completed : Event::EpochCompleted}));
  const DefaultHandlers handlers = attach_defaults(trainer);
  log_to_trackers(job, trainer, evaluator);

  const auto validate = [&] {
    if (handlers.stop_on_nan.diverged_at()) return;
    if (!record.has_validated(state.iteration)) {
      record.add_validation(evaluator.run(validation));
      if (state.iteration == steps) trainer.request_save();
    }
    if (record.take_latest_if_better()) trainer.fire(kImproved);
  };
  trainer.on(Event::Started, "validation", [&] {
    record.set_best(step_of_best_checkpoint(model.world(), job));
    if (prepared.facts.value("baseline", false) && state.iteration == 0 && !record.has_validated(0))
      record.add_validation(evaluator.run(validation));
  });
  trainer.on(Event::EpochCompleted.every(period) | Event::Completed, "validation", validate);

  log::info("Training for ", steps, " steps of ", job.get<int64_t>("batch_size"), " samples, on ", model.world());
  trainer.run(training, {.max_epochs = (steps - 1) / training.size() + 1, .max_iterations = steps});

  const int64_t best_step = load_best_weights(model, RunFolder{job.path("out")}.checkpoints()).iteration;
  Json seconds{{"preparing", prepared.facts.at("seconds")}};
  seconds.update(record.seconds());
  const double train_seconds = seconds["loading"].get<double>() + seconds["computing"].get<double>();
  const double rate = job.get<double>("lr") > 0 ? job.get<double>("lr") : job.find<double>("head_lr").value_or(0);
  return {{"steps", state.iteration},
          {"epochs", state.epoch},
          {"best_step", best_step},
          {"train_seconds", train_seconds},
          {"samples_per_second", static_cast<double>(state.samples) / train_seconds},
          {"seconds", seconds},
          {"curves", record.curves([&](int64_t step) { return rate * schedule(step); })}};
}

}  // namespace

void train(const World& world, const Job& job, const Prepared& prepared) {
  Record record;
  const Json notes = prepared.facts.value("notes", Json::array());
  for (const Json& note : notes) log::info(printable(note.get<std::string>()));
  const std::unique_ptr<Samples> training = task_of(job).open(job, prepared, Split::Train);
  const std::unique_ptr<Samples> validation = task_of(job).open(job, prepared, Split::Validation);
  const Model model = model_to_train(world, job, prepared);
  const std::unique_ptr<Criterion> criterion = criterion_of(job, prepared);

  const DataLoader<Batch> batches = training_batches(world, job, *training);
  const Json course = fit(job, prepared, model, *criterion, batches, batches_in_order(world, job, *validation), record);
  if (world.rank() == 0) write_model(job, prepared, model);

  const Findings findings =
      examiner_of(job, prepared, model, *criterion)->examine(*validation, record.scores_at(course["best_step"]));
  const std::string fingerprint = model.fingerprint();
  if (world.rank() != 0) return;
  Json summary{{"task", job.at("task")}, {"model", job.at("model")}};
  summary.update(findings.scores);
  if (prepared.facts.contains("classes")) summary["classes"] = prepared.facts["classes"];
  summary.update({{"train_samples", training->size()},
                  {"parameters", prepared.facts.at("parameters")},
                  {"trained_parameters", count_trained(model.module())},
                  {"ranks", world.size()},
                  {"device", c10::DeviceTypeName(world.device().type(), /*lower_case=*/true)},
                  {"precision", job.at("precision")},
                  {"fingerprint", fingerprint},
                  {"notes", notes}});
  summary.update(course);
  write_summary(job, summary, findings.mistakes);
}

}  // namespace lockstep::jobs
