#pragma once

#include <cstdint>
#include <memory>

#include <c10/core/StreamGuard.h>

#include <lockstep/core/text.h>

namespace at {
class Tensor;
}

namespace c10 {
struct Event;
}

// Streams and events of any device, through LibTorch's generic interface. On the CPU, whose work is done by the time a
// call returns, all of this does nothing.

namespace lockstep::detail {

/// Makes `device` this thread's for good. A new thread starts on GPU 0, where even destroying an event would make CUDA
/// set up a context of several hundred megabytes.
void use_device(c10::Device device);

/// The stream on which this thread's work for `device` is queued.
c10::Stream current_stream(c10::Device device);

/// The library's own streams: one of each for a device, so that each reuses its cached memory.
enum class SideStream : uint8_t { Communication, Upload };
c10::Stream side_stream(c10::Device device, SideStream which);

/// While it lives, this thread uses `stream` and its device.
class OnStream {
 public:
  explicit OnStream(c10::Stream stream) {
    if (!stream.device().is_cpu()) guard_.reset_stream(stream);
  }

 private:
  c10::OptionalStreamGuard guard_;
};

/// A point in a stream's queue. Copies refer to the same one, and any thread may use them.
class StreamEvent {
 public:
  enum class Timing : uint8_t { Off, On };

  /// One that has been reached.
  StreamEvent() = default;

  /// After all the work that is now on the current stream of `device`.
  explicit StreamEvent(c10::Device device, Timing timing = Timing::Off);

  [[nodiscard]] bool is_reached() const;

  /// Blocks this thread.
  void wait() const;

  /// Makes later work on the current stream wait, and returns at once.
  void hold_current_stream() const;

  /// Both must have timing on, and have been reached.
  [[nodiscard]] Seconds since(const StreamEvent& earlier) const;

 private:
  std::shared_ptr<c10::Event> event_;
};

/// Moves this thread's work to a side stream and back, in order: the side stream first waits for the current one, which
/// then waits for the side stream. The host waits for neither.
class OnSideStream {
 public:
  OnSideStream(c10::Device device, SideStream which);
  OnSideStream(const OnSideStream&) = delete;
  OnSideStream& operator=(const OnSideStream&) = delete;
  ~OnSideStream();

 private:
  c10::Device device_;
  std::optional<OnStream> away_;
};

/// Tells the allocator that `stream` uses `tensor`, which was made on another. Otherwise its memory could be reused
/// while that work is still queued.
void note_use(const at::Tensor& tensor, c10::Stream stream);

}  // namespace lockstep::detail
