#include <lockstep/launch/relay.h>

#include <fcntl.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include <lockstep/launch/output.h>
#include <lockstep/launch/process.h>

namespace lockstep::launch {

using detail::Descriptor;

namespace {

/// A longer line is passed on in pieces, so that binary output cannot fill the launcher's memory.
constexpr size_t kLongestLine = size_t{16} << 20U;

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

}  // namespace lockstep::launch
