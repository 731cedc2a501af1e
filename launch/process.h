#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include <lockstep/core/error.h>
#include <lockstep/core/file.h>

namespace lockstep::launch {

/// The program does not exist, or cannot be executed.
class CannotRun : public Error {
 public:
  using Error::Error;
};

/// Both ends are closed on exec.
struct Pipe {
  detail::Descriptor reading_end;
  detail::Descriptor writing_end;

  Pipe();
};

struct ProcessSetup {
  std::vector<std::string> command;
  std::map<std::string, std::string> variables;
  std::vector<int> cpus;  ///< Empty for no binding.
  bool reads_input = false;
  detail::Descriptor output;
  detail::Descriptor errors;
};

/// Starts a process as the leader of a new process group. The launcher must have only one thread.
pid_t spawn(const ProcessSetup& setup);

/// A process that outlives the launcher just long enough to kill the ranks' process groups, in case the launcher is
/// itself killed outright. Make it before the ranks' pipes, which it would hold open.
class Guardian {
 public:
  Guardian();
  Guardian(const Guardian&) = delete;
  Guardian& operator=(const Guardian&) = delete;
  ~Guardian();

  void watch(pid_t group) const { send(group); }
  void forget(pid_t group) const { send(-group); }

 private:
  void send(pid_t message) const;

  detail::Descriptor pipe_;
  pid_t process_ = 0;
};

/// Kills and reaps the launcher's remaining children, among them any that left their rank's process group and were
/// orphaned to it. Those in `spared` were its children before the job.
void kill_strays(const std::vector<pid_t>& spared);

std::vector<pid_t> own_children();

}  // namespace lockstep::launch
