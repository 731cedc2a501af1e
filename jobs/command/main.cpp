// The commands for job files, which `lockstep` hands over to this program.

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <map>

#include <lockstep/core/console.h>
#include <lockstep/core/environment.h>
#include <lockstep/core/error.h>
#include <lockstep/core/exit_status.h>
#include <lockstep/jobs/command/commands.h>
#include <lockstep/jobs/command/keys.h>

namespace lockstep::jobs {
namespace {

constexpr std::string_view kTrainHelp = R"(Usage: lockstep train [JOB.yaml] [KEY=VALUE ...]

Prepares a job and trains it. Later words override the file. The same command again resumes.
It starts its own ranks, or joins those of mpirun, srun, torchrun or lockstep launch.

  lockstep train task=image-classification model=timm/resnet18.a1_in1k data=photos out=runs/photos
)";

constexpr std::string_view kPrepareHelp = R"(Usage: lockstep prepare [JOB.yaml] [KEY=VALUE ...]

Does all of a job that needs Python. The folder `out` can then be copied to machines that have none, and trained there.
)";

constexpr std::string_view kPredictHelp = R"(Usage: lockstep predict RUN INPUT... [device=cpu] [batch_size=N]

Prints, as CSV, what the model of a finished run predicts. RUN is its folder, and the inputs are of its task's kind:
pictures, texts, prompts or arrays. A language model takes max_new_tokens=N too. After --, every word is an input.
)";

constexpr std::string_view kEvaluateHelp = R"(Usage: lockstep evaluate RUN [DATA] [device=cpu] [batch_size=N]

Prints, as JSON, the scores of a finished run's model. RUN is its folder, and DATA is laid out as a job's data.
Without DATA, it scores the run's validation set.
)";

struct JobCommand {
  int (*run)(const CommandWords&);
  std::string_view help;
  bool takes_job;
};

/// The shell of `srun --pty` is the first task of a step, whose other tasks will never join it.
void leave_interactive_step() {
  if (detail::process_variable("SLURM_PTY_PORT") && isatty(STDIN_FILENO) != 0) unsetenv("SLURM_STEP_NUM_TASKS");
}

int dispatch_job_command(const std::string& name, const CommandWords& words) {
  const std::map<std::string, JobCommand> commands{{"train", {train_command, kTrainHelp, true}},
                                                   {"prepare", {prepare_command, kPrepareHelp, true}},
                                                   {"predict", {predict_command, kPredictHelp, false}},
                                                   {"evaluate", {evaluate_command, kEvaluateHelp, false}},
                                                   {"rank", {rank_command, kTrainHelp, true}}};
  if (!commands.contains(name)) throw Error("this program is only a part of 'lockstep'. Run 'lockstep --help'");
  const JobCommand& command = commands.at(name);
  if (words.empty()) {
    std::cerr << command.help << (command.takes_job ? "\n--help lists the keys.\n" : "");
    return kExitUsage;
  }
  const auto plain = std::ranges::find(words, "--");
  if (std::any_of(words.begin(), plain, [](const std::string& word) { return word == "--help" || word == "-h"; })) {
    const auto task = std::ranges::find_if(words, [](const std::string& word) { return word.starts_with("task="); });
    std::cout << command.help;
    if (command.takes_job) std::cout << describe_keys(task == words.end() ? "" : task->substr(task->find('=') + 1));
    return kExitSuccess;
  }
  leave_interactive_step();
  return command.run(words);
}

}  // namespace

void print_mistake(std::string_view message) {
  detail::console::write_line(detail::concat("lockstep: error: ", message));
}

}  // namespace lockstep::jobs

int main(int argc, char** argv) {
  using namespace lockstep;
  try {
    return jobs::dispatch_job_command(argc > 1 ? argv[1] : "", {argv + std::min(argc, 2), argv + argc});
  } catch (const Error& error) {
    jobs::print_mistake(error.what());
    return kExitUsage;
  } catch (...) {
    jobs::print_mistake(lockstep::detail::message_of());
    return kExitFailure;
  }
}
