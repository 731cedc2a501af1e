#pragma once

#include <lockstep/jobs/task.h>

namespace lockstep::jobs {

/// Each call runs $LOCKSTEP_PYTHON, or else python3. It ends if this process does. A mistake of the user's becomes an
/// Error, and any other failure a std::runtime_error.
/// `advice` ends the error for a Python that is missing.
Python python_for(const Job& job, const char* advice = "");

inline std::filesystem::path beside_this_program(const std::filesystem::path& name) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / name;
}

/// Replaces this process. It returns only if it cannot, with the reason in `errno`.
void become_command(std::vector<std::string> command);

}  // namespace lockstep::jobs
