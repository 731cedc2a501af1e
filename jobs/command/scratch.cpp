#include <lockstep/jobs/command/scratch.h>

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include <lockstep/core/error.h>

namespace lockstep::jobs {

ScratchFolder::ScratchFolder() {
  std::string name = std::filesystem::temp_directory_path() / "lockstep-XXXXXX";
  std::array<int, 2> ends{};
  if (mkdtemp(name.data()) == nullptr || pipe2(ends.data(), O_CLOEXEC) != 0)
    detail::fail_with_errno("cannot create the temporary folder ", quote(name));
  path_ = std::filesystem::absolute(name);
  const detail::Descriptor reading_end(ends[0]);
  lifeline_ = detail::Descriptor(ends[1]);
  remover_ = fork();
  if (remover_ < 0) detail::fail_with_errno("cannot start a process");
  if (remover_ > 0) return;

  setsid();  // So that the terminal's signals spare it.
  lifeline_.close();
  for (char byte = 0; read(reading_end.get(), &byte, 1) < 0 && errno == EINTR;) {
  }
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
  _exit(0);
}

ScratchFolder::~ScratchFolder() {
  lifeline_.close();
  waitpid(remover_, nullptr, 0);
}

}  // namespace lockstep::jobs
