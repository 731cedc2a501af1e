#include <lockstep/launch/output.h>

#include <poll.h>
#include <unistd.h>

#include <climits>
#include <deque>

#include <lockstep/core/error.h>
#include <lockstep/core/exit_status.h>
#include <lockstep/core/file.h>

namespace lockstep::launch {

namespace {

/// Whether the terminal's cursor stands on a progress bar, which a line from another rank has to erase first.
bool is_on_status_line = false;

struct Queued {
  int destination;
  std::string text;
  size_t written = 0;
};

/// One queue for both streams, which are often the same file.
std::deque<Queued> queue;
size_t queued_bytes = 0;

/// A pipe that can be written to at all takes PIPE_BUF bytes without blocking.
bool write_some(int patience_milliseconds) {
  if (queue.empty()) return false;
  Queued& first = queue.front();
  pollfd writable{.fd = first.destination, .events = POLLOUT};
  if (poll(&writable, 1, patience_milliseconds) != 1) return false;
  const std::string_view piece = std::string_view(first.text).substr(first.written, PIPE_BUF);
  detail::write_all(first.destination, piece);  // If the reader has gone, the job still goes on.
  queued_bytes -= piece.size();
  first.written += piece.size();
  if (first.written == first.text.size()) queue.pop_front();
  return true;
}

}  // namespace

void write_to(int destination, bool is_terminal, std::string_view text) {
  const bool erase = is_terminal && std::exchange(is_on_status_line, text.ends_with('\r'));
  queued_bytes += queue.emplace_back(destination, detail::concat(erase ? "\033[K" : "", text)).text.size();
  write_queued();
}

void say(std::string_view message) {
  write_to(STDERR_FILENO, isatty(STDERR_FILENO) != 0, detail::concat("lockstep: ", message, '\n'));
}

size_t write_queued() {
  while (write_some(0)) {
  }
  return queued_bytes;
}

int status_of(const std::function<int()>& command) {
  int status = kExitFailure;
  try {
    status = command();
  } catch (...) {
    say(detail::message_of());
  }
  while (!queue.empty()) write_some(-1);
  return status;
}

}  // namespace lockstep::launch
