#include <lockstep/jobs/command/python.h>

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include <lockstep/core/environment.h>
#include <lockstep/core/error.h>
#include <lockstep/core/file.h>

namespace lockstep::jobs {
namespace {

constexpr int kNoInterpreter = 127;
constexpr int kNoPackage = 126;

/// As `-m lockstep_jobs`, but the path starts with its argument in place of the current folder, whose files could
/// shadow modules. And Ctrl-C prints no traceback.
constexpr const char* kPythonStart = R"(import sys
sys.path[:] = filter(None, [sys.argv.pop(), *sys.path])
import importlib.util, runpy, signal
signal.signal(signal.SIGINT, signal.SIG_DFL)
if not importlib.util.find_spec("lockstep_jobs"): sys.exit(126)
runpy.run_module("lockstep_jobs", run_name="__main__", alter_sys=True))";

/// Returns the status that `waitpid` gives. The command's output goes to our standard error.
int run_with_input(const std::vector<std::string>& command, const detail::Descriptor& input) {
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) detail::fail_with_errno("cannot start Python");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(input.get(), STDIN_FILENO);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    if (getppid() == parent) become_command(command);
    _exit(kNoInterpreter);
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

/// The request and then the reply lie in one file in memory, which is Python's standard input.
Json ask_python(const std::string& task, const Json& question, const char* advice) {
  // An installation has its packages, and in an environment its Python, at these places.
  const std::filesystem::path packages = beside_this_program("../share/lockstep/python").lexically_normal();
  const std::filesystem::path own = beside_this_program("python3");
  const std::string python = detail::process_variable("LOCKSTEP_PYTHON").value_or(exists(own) ? own : "python3");
  const detail::Descriptor file(memfd_create("lockstep-request", MFD_CLOEXEC));
  if (!file || !detail::write_all(file.get(), question.dump(-1, ' ', false, Json::error_handler_t::replace)))
    detail::fail_with_errno("cannot write the request for Python");
  const int status = run_with_input({python, "-c", kPythonStart, exists(packages) ? packages : ""}, file);

  if (WIFSIGNALED(status)) {
    if (WTERMSIG(status) == SIGINT) static_cast<void>(raise(SIGINT));
    throw std::runtime_error(detail::concat("Python was ended by signal ", WTERMSIG(status), " (",
                                            strsignal(WTERMSIG(status)), ')',
                                            WTERMSIG(status) == SIGKILL ? ". It may have run out of memory" : ""));
  }
  if (const int code = WEXITSTATUS(status); code == kNoInterpreter || code == kNoPackage) {
    throw Error("task=", task, " needs Python for this, but ", quote(python),
                code == kNoPackage ? " lacks the package lockstep_jobs" : " cannot be run",
                ". Set LOCKSTEP_PYTHON to a Python in which lockstep-torch is installed", advice);
  }
  const std::string text = read_file(detail::concat("/proc/self/fd/", file.get()), UINT64_MAX);
  Json reply = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (reply.contains("error")) throw Error(reply["error"].get<std::string>());
  if (!reply.contains("result")) {
    throw std::runtime_error(detail::concat(quote(python), " ended with status ", WEXITSTATUS(status),
                                            " and no result. What it printed is above"));
  }
  return std::move(reply["result"]);
}

}  // namespace

Python python_for(const Job& job, const char* advice) {
  return [task = job.get<std::string>("task"), advice](const std::string& function, const Json& request,
                                                       const std::filesystem::path& folder) {
    return ask_python(task, {{"task", task}, {"function", function}, {"request", request}, {"folder", folder.string()}},
                      advice);
  };
}

void become_command(std::vector<std::string> command) {
  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });
  execvp(arguments.front(), arguments.data());
}

}  // namespace lockstep::jobs
