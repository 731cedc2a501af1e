#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

// This machine's processes, as /proc shows them.

namespace lockstep::detail {

struct ProcessStatus {
  pid_t id = 0;
  pid_t parent = 0;
  char state = 0;          ///< As `ps` prints it.
  std::string start_time;  ///< It tells the process from a later one with the same id.
};

std::optional<ProcessStatus> status_of(pid_t process);
std::vector<ProcessStatus> list_processes();

/// False if that cannot be told, as when this process has no descriptor left to look with.
bool has_ended(const ProcessStatus& process);

/// From the environment that the process was started with. Nothing if it may not be read.
std::optional<std::string> variable_of(pid_t process, const std::string& name);

}  // namespace lockstep::detail
