#include <lockstep/launch/output.h>

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <deque>

#include <lockstep/core/error.h>
#include <lockstep/core/exit_status.h>
#include <lockstep/launch/process.h>

namespace lockstep::launch {

using detail::Descriptor;

namespace {

/// A longer line is passed on in pieces, so that binary output cannot fill the launcher's memory.
constexpr size_t kLongestLine = size_t{16} << 20U;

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

void write_to(int destination, bool is_terminal, std::string_view text) {
  const bool erase = is_terminal && std::exchange(is_on_status_line, text.ends_with('\r'));
  queued_bytes += queue.emplace_back(destination, detail::concat(erase ? "\033[K" : "", text)).text.size();
  write_queued();
}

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

bool open_terminal_like(int model, Descriptor& reading_end, Descriptor& writing_end) {
  reading_end = Descriptor(posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC));
  std::array<char, 64> name{};
  if (!reading_end || unlockpt(reading_end.get()) != 0 || ptsname_r(reading_end.get(), name.data(), name.size()) != 0)
    return false;
  writing_end = Descriptor(open(name.data(), O_WRONLY | O_NOCTTY | O_CLOEXEC));
  termios settings{};
  if (!writing_end || tcgetattr(writing_end.get(), &settings) != 0) return false;
  cfmakeraw(&settings);  // The real terminal translates newlines.
  tcsetattr(writing_end.get(), TCSANOW, &settings);
  if (winsize size{}; ioctl(model, TIOCGWINSZ, &size) == 0) ioctl(reading_end.get(), TIOCSWINSZ, &size);
  return true;
}

}  // namespace

void say(std::string_view message) {
  write_to(STDERR_FILENO, isatty(STDERR_FILENO) != 0, detail::concat("lockstep: ", message, '\n'));
}

size_t write_queued() {
  while (write_some(0)) {
  }
  return queued_bytes;
}

void flush_queued() {
  while (!queue.empty()) write_some(-1);
}

Relay::Relay(int destination, std::shared_ptr<Descriptor> log)
    : destination_(destination), is_terminal_(isatty(destination) != 0), log_(std::move(log)) {
  // A log file should hold plain lines, so with one the rank is not told of the terminal.
  if (!is_terminal_ || log_ || !open_terminal_like(destination, reading_end_, writing_end_)) {
    Pipe pipe;
    reading_end_ = std::move(pipe.reading_end);
    writing_end_ = std::move(pipe.writing_end);
  }
  fcntl(reading_end_.get(), F_SETFL, O_NONBLOCK);
}

void Relay::emit(size_t length) {
  const std::string_view text(pending_.data(), length);
  write_to(destination_, is_terminal_, text);
  if (log_ && *log_ && !detail::write_all(log_->get(), text)) {
    say("a rank's log file cannot be written, so it ends here: " + std::generic_category().message(errno));
    log_->close();
  }
  pending_.erase(0, length);
}

bool Relay::pump() {
  if (!reading_end_) return false;
  std::array<char, 65536> block;
  const ssize_t got = read(reading_end_.get(), block.data(), block.size());
  if (got <= 0) {
    if (got == 0 || (errno != EAGAIN && errno != EINTR)) reading_end_.close();
    return false;
  }
  const std::string_view arrived(block.data(), got);
  pending_ += arrived;
  if (const size_t last = arrived.find_last_of(is_terminal_ ? "\r\n" : "\n"); last != std::string_view::npos) {
    emit(pending_.size() - arrived.size() + last + 1);
  } else if (pending_.size() > kLongestLine) {
    emit(pending_.size());
  }
  return true;
}

void Relay::drain() {
  // A pipe holds only so much, and the bound keeps a writer that escaped the job from holding us here.
  for (int blocks_left = 256; blocks_left > 0 && pump(); --blocks_left) {
  }
  if (pending_.empty()) return;
  pending_ += '\n';
  emit(pending_.size());
}

int status_of(const std::function<int()>& command) {
  int status = kExitFailure;
  try {
    status = command();
  } catch (...) {
    say(detail::message_of());
  }
  flush_queued();
  return status;
}

}  // namespace lockstep::launch
