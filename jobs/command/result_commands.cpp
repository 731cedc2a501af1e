// The commands that use a finished run.

#include <algorithm>
#include <array>
#include <iostream>

#include <lockstep/core/exit_status.h>
#include <lockstep/distributed/startup/launch_info.h>
#include <lockstep/formats/csv.h>
#include <lockstep/jobs/command/commands.h>
#include <lockstep/jobs/command/python.h>
#include <lockstep/jobs/command/ranks.h>
#include <lockstep/jobs/command/run_state.h>
#include <lockstep/jobs/command/scratch.h>
#include <lockstep/jobs/command/values.h>
#include <lockstep/jobs/training/training.h>

namespace lockstep::jobs {
namespace {

struct ResultRequest {
  RunFolder run;
  CommandWords settings;
  CommandWords sources;
};

RunFolder finished_run_at(const std::filesystem::path& path) {
  const RunFolder run{path};
  if (!is_run_folder(run)) {
    for (RunFolder above{weakly_canonical(absolute(path))}; above.root.has_relative_path();) {
      above.root = above.root.parent_path();
      if (exists(path) && is_run_folder(above))
        throw Error(quote(path.string()), " is a part of a run. Give its folder, ", quote(shown_path(above.root)));
    }
    throw Error(quote(path.string()), exists(path) ? " is not a run's folder" : " does not exist",
                ". The first word must be the out of a job that 'lockstep train' has finished");
  }
  if (!is_finished_run(run)) {
    throw Error("the run in ", quote(path.string()), " has not finished, so it has no model yet. ",
                exists(run.job()) ? "To go on with it: lockstep train " + shown_path(run.job()) : "Train it first");
  }
  return run;
}

/// A text may have any form, so only these keys count as keys, and none does after "--".
ResultRequest result_request_in(const CommandWords& words) {
  if (detail::detect_launch().size > 1) throw Error("this command is one process. Run it without a launcher");
  ResultRequest request;
  const auto plain = std::ranges::find(words, "--");
  for (auto word = words.begin(); word != words.end(); ++word) {
    const auto is_its_key = [&](const char* key) { return word->starts_with(key); };
    const bool is_setting =
        word < plain &&
        std::ranges::any_of(std::array{"device=", "batch_size=", "skip_damaged=", "max_new_tokens="}, is_its_key);
    if (word < plain && word->starts_with("--"))
      throw Error("there is no flag ", quote(*word),
                  ". The keys are device, batch_size, skip_damaged and max_new_tokens, as KEY=VALUE. "
                  "After --, every word is an input");
    if (word != plain) (is_setting ? request.settings : request.sources).push_back(*word);
  }
  if (request.sources.empty()) throw Error("name the folder of a finished run");
  request.run = finished_run_at(request.sources.front());
  request.sources.erase(request.sources.begin());
  return request;
}

/// The job as it was trained, even if its file has been edited since, in one process on this machine.
Job job_of_finished(const ResultRequest& request) {
  const RunFolder run{absolute(request.run.root)};
  CommandWords words{run.job(), "out=" + run.root.string(), "device=auto", "ranks=1"};
  const RunRecord record = RunRecord::of(run).value_or(RunRecord());
  for (const Json& section : {record.preparation, record.training}) {
    for (const auto& [key, value] : section.items()) {
      if (!value.is_object()) words.push_back(key + '=' + word_for(value));
    }
  }
  words.insert(words.end(), request.settings.begin(), request.settings.end());
  return Job::parse(words);
}

/// A finished run, with the data that a command names.
class FinishedRun {
 public:
  FinishedRun(const ResultRequest& request, bool is_labelled)
      : job_(job_of_finished(request)),
        prepared_(prepared_in({job_.path("out")})),
        data_{request.sources, is_labelled, scratch_.path()} {
    gpus_for(job_);
  }

  void print_predictions() const {
    const auto completions = task_of(job_).generate(job_, prepared_, data_, python_for(job_));
    if (completions) {
      std::cout << "input,prediction,score\n";
      for (const auto& [prompt, text] : *completions) std::cout << csv_cell(prompt) << ',' << csv_cell(text) << ",\n";
    } else {
      const World world = lone_world();
      predict(world, job_, prepared_, *samples(), std::cout);
    }
  }

  void print_scores() const {
    const World world = lone_world();
    std::cout << evaluate(world, job_, prepared_, *samples()).dump(2, ' ', false, Json::error_handler_t::replace)
              << '\n';
  }

 private:
  [[nodiscard]] World lone_world() const {
    WorldOptions options = world_options_of(job_);
    options.exact.reset();  // It would keep to one core.
    return World(options);
  }

  [[nodiscard]] std::unique_ptr<Samples> samples() const {
    return data_.sources.empty() ? task_of(job_).open(job_, prepared_, Split::Validation)
                                 : task_of(job_).read(job_, prepared_, data_, python_for(job_));
  }

  ScratchFolder scratch_;
  Job job_;
  Prepared prepared_;
  NewData data_;
};

int flush_results() {
  if (!std::cout.flush()) throw std::runtime_error("cannot write the standard output");
  return kExitSuccess;
}

}  // namespace

int predict_command(const CommandWords& words) {
  const ResultRequest request = result_request_in(words);
  if (request.sources.empty()) throw Error("there is nothing to predict. Use: lockstep predict RUN INPUT...");
  FinishedRun(request, /*is_labelled=*/false).print_predictions();
  return flush_results();
}

int evaluate_command(const CommandWords& words) {
  ResultRequest request = result_request_in(words);
  if (request.sources.size() > 1) {
    throw Error(quote(request.sources[1]), " is a word too many. ",
                "Use: lockstep evaluate RUN [DATA] [device=VALUE] [batch_size=VALUE]");
  }
  for (std::string& data : request.sources) {
    if (data.starts_with("data=") || data.starts_with("validation=")) data.erase(0, data.find('=') + 1);
    data = value_for({"data", Key::Kind::Path}, {.text = data});
  }
  FinishedRun(request, /*is_labelled=*/true).print_scores();
  return flush_results();
}

}  // namespace lockstep::jobs
