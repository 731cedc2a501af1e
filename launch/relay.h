#pragma once

#include <memory>
#include <string>

#include <lockstep/core/file.h>

namespace lockstep::launch {

/// Passes one of a rank's streams on to one of the launcher's, in whole lines. If that is a terminal, the rank gets one
/// too, so that it can draw a progress bar.
class Relay {
 public:
  /// `log` is a file that gets a copy, or null.
  Relay(int destination, std::shared_ptr<detail::Descriptor> log);

  /// The end for the rank to write to. Call it once.
  detail::Descriptor take_writing_end() { return std::move(writing_end_); }

  /// Negative once the stream has ended.
  [[nodiscard]] int descriptor() const { return reading_end_.get(); }

  /// Passes on some of what has arrived, without blocking. Returns false if there was nothing.
  bool pump();

  /// Passes on all that is left, with a newline if the last line has none.
  void drain();

 private:
  void emit(size_t length);

  int destination_;
  bool is_terminal_;
  std::shared_ptr<detail::Descriptor> log_;
  detail::Descriptor reading_end_;
  detail::Descriptor writing_end_;
  std::string pending_;
};

}  // namespace lockstep::launch
