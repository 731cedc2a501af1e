#include <unistd.h>

#include <filesystem>
#include <iostream>
#include <string_view>

#include <lockstep/core/error.h>
#include <lockstep/core/exit_status.h>
#include <lockstep/core/version.h>
#include <lockstep/launch/commands.h>
#include <lockstep/launch/output.h>

namespace {

constexpr std::string_view kUsage = R"(Usage: lockstep COMMAND

  train [JOB] KEY=VALUE...     train a job, or resume it
  prepare [JOB] KEY=VALUE...   do only the part of a job that needs Python
  predict RUN INPUT...         print what a finished run's model predicts, as CSV
  evaluate RUN [DATA]          print its scores, as JSON
  launch -n N PROGRAM ARGS...  start the ranks of a job on this node
  doctor                       describe this machine or job, and try an all-reduce
  inspect PATH                 list and verify checkpoints, or plan a model's memory
  export CHECKPOINT            write a checkpoint's model as one file, for Python

Each command has its own --help. --version prints the version.
)";

[[noreturn]] void hand_over(const std::filesystem::path& program, char* const* argv) {
  execv(program.c_str(), argv);
  lockstep::detail::fail_with_errno("cannot run ", lockstep::quote(program.string()),
                                    ", which must be beside this program");
}

int dispatch(int argc, char* const* argv) {
  const std::string_view command = argc > 1 ? argv[1] : "";
  if (command == "launch") return lockstep::launch::launch(argc - 1, argv + 1);
  if (command == "doctor" || command == "inspect" || command == "export")
    hand_over(lockstep::launch::tools_program(), argv);
  if (command == "train" || command == "prepare" || command == "predict" || command == "evaluate")
    hand_over(lockstep::launch::tools_program().replace_filename("lockstep-job"), argv);
  if (command == "--version") {
    std::cout << "lockstep " << lockstep::version() << '\n';
    return lockstep::kExitSuccess;
  }
  if (command == "--help" || command == "-h" || command == "help") {
    std::cout << kUsage;
    return lockstep::kExitSuccess;
  }
  if (!command.empty()) lockstep::launch::say("there is no command " + lockstep::quote(command));
  std::cerr << kUsage;
  return lockstep::kExitUsage;
}

}  // namespace

int main(int argc, char** argv) {
  return lockstep::launch::status_of([&] { return dispatch(argc, argv); });
}
