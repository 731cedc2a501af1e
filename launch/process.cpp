#include <lockstep/launch/process.h>

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <set>

#include <lockstep/distributed/startup/cores.h>
#include <lockstep/distributed/startup/processes.h>

namespace lockstep::launch {

using detail::Descriptor;

namespace {

pid_t fork_or_fail() {
  const pid_t child = fork();
  if (child < 0) detail::fail_with_errno("cannot start a process");
  return child;
}

[[noreturn]] void become(const ProcessSetup& setup, pid_t launcher, const Descriptor& failures) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != launcher) _exit(EXIT_FAILURE);
  // A launcher started in the background by a script inherits SIGINT as ignored, yet passes it on.
  for (const int signal : {SIGPIPE, SIGINT, SIGQUIT}) static_cast<void>(std::signal(signal, SIG_DFL));
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);

  // Outside the foreground process group, reading the terminal would stop the rank.
  if (!setup.reads_input || isatty(STDIN_FILENO) != 0) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  dup2(setup.output.get(), STDOUT_FILENO);
  dup2(setup.errors.get(), STDERR_FILENO);
  if (!setup.cpus.empty()) detail::bind_to(setup.cpus);
  for (const auto& [name, value] : setup.variables) setenv(name.c_str(), value.c_str(), 1);

  std::vector<std::string> words = setup.command;
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  execvp(arguments.front(), arguments.data());
  detail::write_all(failures.get(), std::generic_category().message(errno));
  _exit(EXIT_FAILURE);
}

[[noreturn]] void guard(const Descriptor& messages) {
  setsid();  // So that a signal to the launcher's process group spares it.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) close(stream);
  std::set<pid_t> groups;
  for (pid_t message = 0; read(messages.get(), &message, sizeof(message)) == sizeof(message);) {
    if (message > 0) groups.insert(message);
    groups.erase(-message);
  }
  for (const pid_t group : groups) kill(-group, SIGKILL);
  _exit(EXIT_SUCCESS);
}

}  // namespace

Pipe::Pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) detail::fail_with_errno("cannot create a pipe");
  reading_end = Descriptor(ends[0]);
  writing_end = Descriptor(ends[1]);
}

pid_t spawn(const ProcessSetup& setup) {
  Pipe failures;
  const pid_t launcher = getpid();
  const pid_t child = fork_or_fail();
  if (child == 0) become(setup, launcher, failures.writing_end);

  // The pipe closes unwritten when exec succeeds, by which time the process group exists too.
  failures.writing_end.close();
  std::array<char, 256> reason{};
  if (read(failures.reading_end.get(), reason.data(), reason.size() - 1) <= 0) return child;
  waitpid(child, nullptr, 0);
  const std::string& program = setup.command.front();
  const bool is_here = program.find('/') == std::string::npos && access(program.c_str(), X_OK) == 0;
  throw CannotRun(detail::concat("cannot run ", quote(program), ": ", reason.data(),
                                 is_here ? ". For the one in this folder, write ./" + printable(program) : ""));
}

Guardian::Guardian() {
  Pipe messages;
  process_ = fork_or_fail();
  if (process_ == 0) {
    messages.writing_end.close();
    guard(messages.reading_end);
  }
  pipe_ = std::move(messages.writing_end);
}

Guardian::~Guardian() {
  pipe_.close();
  waitpid(process_, nullptr, 0);
}

void Guardian::send(pid_t message) const {
  detail::write_all(pipe_.get(), {reinterpret_cast<const char*>(&message), sizeof(message)});
}

std::vector<pid_t> own_children() {
  std::vector<pid_t> children;
  for (const detail::ProcessStatus& process : detail::list_processes()) {
    if (process.parent == getpid()) children.push_back(process.id);
  }
  return children;
}

void kill_strays(const std::vector<pid_t>& spared) {
  for (bool found = true; found;) {  // Each death can orphan more.
    found = false;
    for (const pid_t child : own_children()) {
      if (std::ranges::count(spared, child) > 0 || kill(child, SIGKILL) != 0) continue;
      found = waitpid(child, nullptr, 0) == child || found;
    }
  }
}

}  // namespace lockstep::launch
