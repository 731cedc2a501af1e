#pragma once

#include <optional>
#include <string>

#include <lockstep/core/file.h>
#include <lockstep/core/text.h>

namespace lockstep::detail {

/// Lines of text over a socket. Nothing blocks unless given a time to wait, so a frozen peer cannot stall its user.
class Channel {
 public:
  Channel() = default;
  explicit Channel(Descriptor socket) : socket_(std::move(socket)) {}

  /// Sends what the socket takes now, and the rest at later calls of `send` or `receive`.
  void send(const std::string& line);

  /// The next whole line, if one arrives within `patience`.
  std::optional<std::string> receive(Seconds patience = {});

  /// False once the peer has closed its end, or has sent an absurdly long line.
  [[nodiscard]] bool open() const { return static_cast<bool>(socket_); }
  [[nodiscard]] const Descriptor& socket() const { return socket_; }

 private:
  void flush();

  Descriptor socket_;
  std::string incoming_;
  std::string outgoing_;
};

}  // namespace lockstep::detail
