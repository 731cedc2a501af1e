#include <lockstep/distributed/startup/processes.h>

#include <cerrno>
#include <csignal>
#include <fstream>

#include <lockstep/core/file.h>
#include <lockstep/core/text.h>

namespace lockstep::detail {

std::optional<ProcessStatus> status_of(pid_t process) {
  // The fields are "ID (NAME) STATE PARENT …", and the name may hold anything.
  const std::string line = first_line_of(concat("/proc/", process, "/stat"));
  const std::vector<std::string> fields = split(line.substr(line.rfind(')') + 1), ' ');
  constexpr size_t kStartTime = 20;
  if (fields.size() <= kStartTime) return std::nullopt;
  return ProcessStatus{process, static_cast<pid_t>(parse_integer(fields[2]).value_or(0)), fields[1][0],
                       fields[kStartTime]};
}

std::vector<ProcessStatus> list_processes() {
  std::vector<ProcessStatus> processes;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", error)) {
    const auto id = parse_integer(entry.path().filename().string());
    if (auto status = id ? status_of(static_cast<pid_t>(*id)) : std::nullopt) processes.push_back(std::move(*status));
  }
  return processes;
}

bool has_ended(const ProcessStatus& process) {
  if (const auto now = status_of(process.id)) return now->state == 'Z' || now->start_time != process.start_time;
  return kill(process.id, 0) != 0 && errno == ESRCH;
}

std::optional<std::string> variable_of(pid_t process, const std::string& name) {
  std::ifstream variables(concat("/proc/", process, "/environ"));
  for (std::string entry; std::getline(variables, entry, '\0');) {
    if (entry.starts_with(name + '=')) return entry.substr(name.size() + 1);
  }
  return std::nullopt;
}

}  // namespace lockstep::detail
