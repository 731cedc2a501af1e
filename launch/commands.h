#pragma once

#include <filesystem>

// The commands of the `lockstep` program. Each takes its own name as `argv[0]`, and returns the exit status.

namespace lockstep::launch {

int launch(int argc, const char* const* argv);
int doctor(int argc, const char* const* argv);
int inspect(int argc, const char* const* argv);
int export_part(int argc, const char* const* argv);

/// The program with the commands that need LibTorch, which must be beside this one.
inline std::filesystem::path tools_program() {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename("lockstep-tools");
}

}  // namespace lockstep::launch
