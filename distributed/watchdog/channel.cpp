#include <lockstep/distributed/watchdog/channel.h>

#include <sys/socket.h>

#include <array>
#include <cerrno>

#include <lockstep/distributed/startup/sockets.h>

namespace lockstep::detail {

void Channel::send(const std::string& line) {
  outgoing_ += line + '\n';
  flush();
}

void Channel::flush() {
  if (outgoing_.empty()) return;
  const ssize_t sent = ::send(socket_.get(), outgoing_.data(), outgoing_.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  if (sent >= 0) {
    outgoing_.erase(0, sent);
  } else if (errno != EAGAIN && errno != EINTR) {
    outgoing_.clear();  // The peer is gone, which `receive` reports after the last lines that it sent.
  }
}

std::optional<std::string> Channel::receive(Seconds patience) {
  constexpr size_t kLongestLine = size_t{16} << 20U;
  const auto start = std::chrono::steady_clock::now();
  flush();
  while (true) {
    if (const size_t end = incoming_.find('\n'); end != std::string::npos) {
      std::string line = incoming_.substr(0, end);
      incoming_.erase(0, end + 1);
      return line;
    }
    if (!socket_) return std::nullopt;

    std::array<char, 4096> block;
    const ssize_t got = recv(socket_.get(), block.data(), block.size(), MSG_DONTWAIT);
    if (got > 0 && incoming_.size() < kLongestLine) {
      incoming_.append(block.data(), got);
    } else if (got >= 0 || (errno != EAGAIN && errno != EINTR)) {
      socket_.close();
    } else if (const Seconds left = patience - (std::chrono::steady_clock::now() - start); left > Seconds(0)) {
      wait_readable({socket_.get()}, left);
    } else {
      return std::nullopt;
    }
  }
}

}  // namespace lockstep::detail
