#include <lockstep/core/console.h>

#include <sys/ioctl.h>
#include <unistd.h>

#include <mutex>
#include <string>

#include <lockstep/core/environment.h>
#include <lockstep/core/file.h>
#include <lockstep/core/text.h>

namespace lockstep::detail::console {
namespace {

constexpr std::string_view kEraseLine = "\033[K";

struct Screen {
  std::mutex mutex;
  std::string status;

  // The cursor rests at the start of the status line, so the user's own output overwrites it rather than trailing it.
  void draw(const std::string& lines) const {
    write_all(STDERR_FILENO, status.empty() ? lines : concat(kEraseLine, lines, status, '\r'));
  }
};

Screen& screen() {
  static auto* const instance = new Screen;  // Never destroyed: threads may still log during exit.
  return *instance;
}

}  // namespace

std::optional<int> terminal_columns() {
  winsize size{};
  if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0 || process_variable("TERM") == "dumb") return std::nullopt;
  return size.ws_col > 0 ? size.ws_col : 80;
}

void write_line(std::string_view line) {
  const std::scoped_lock lock(screen().mutex);
  screen().draw(concat(line, '\n'));
}

void set_status(std::string_view text) {
  const std::scoped_lock lock(screen().mutex);
  const bool erase = text.empty() && !screen().status.empty();
  screen().status = text;
  screen().draw(erase ? concat(kEraseLine, '\r') : "");
}

}  // namespace lockstep::detail::console
