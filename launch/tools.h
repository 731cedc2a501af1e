#pragma once

#include <filesystem>

namespace lockstep::launch {

/// The program with the commands that need LibTorch, which must be beside this one.
inline std::filesystem::path tools_program() {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename("lockstep-tools");
}

}  // namespace lockstep::launch
