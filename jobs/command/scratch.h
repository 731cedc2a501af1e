#pragma once

#include <sys/types.h>

#include <filesystem>

#include <lockstep/core/file.h>

namespace lockstep::jobs {

/// An empty temporary folder. A process of its own removes it, so that it also goes after Ctrl-C or a broken pipe.
/// Make it before any thread.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  detail::Descriptor lifeline_;
  pid_t remover_ = 0;
};

}  // namespace lockstep::jobs
