#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include <lockstep/distributed/startup/cores.h>
#include <lockstep/launch/commands.h>
#include <lockstep/launch/options.h>
#include <lockstep/launch/process.h>

namespace lockstep::launch {
namespace {

/// Those that a rank of this build would see.
int count_gpus() {
  Pipe answer;
  const pid_t counter = spawn({.command = {tools_program(), "count-gpus"}, .output = std::move(answer.writing_end)});
  std::array<char, 16> text{};
  const bool has_answered = read(answer.reading_end.get(), text.data(), text.size() - 1) > 0;
  waitpid(counter, nullptr, 0);
  const auto count = detail::parse_integer(text.data());
  if (!has_answered || !count) detail::fail("the GPUs could not be counted. Give --nproc-per-node a number");
  return static_cast<int>(*count);
}

}  // namespace

int count_ranks(const std::string& choice) {
  if (choice == "gpu" || choice == "auto") {
    if (const int gpus = count_gpus(); gpus > 0) return gpus;
    if (choice == "gpu")
      detail::fail("--nproc-per-node is gpu, but there is none. 'lockstep doctor' shows what there is");
  }
  if (choice == "cpu" || choice == "auto") {
    return detail::threads_for(detail::core_share({detail::usable_cores()}, 0, detail::cpu_quota()));
  }
  const auto count = detail::parse_integer(choice);
  if (!count || *count < 1 || *count > kMostRanks) {
    detail::fail("--nproc-per-node must be auto, gpu, cpu or a number from 1 to ", kMostRanks, ", not ", quote(choice));
  }
  return static_cast<int>(*count);
}

}  // namespace lockstep::launch
