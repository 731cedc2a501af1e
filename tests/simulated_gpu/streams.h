#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

// The order of the simulated GPU's work. Thread-safe.

namespace lockstep::testing::simulated {

inline constexpr size_t kStreams = 64;

/// All that is known to come before some point: how many operations of each stream, and when the last of them ends.
struct Point {
  std::array<uint64_t, kStreams> operations{};
  double milliseconds = 0;
  bool is_stuck = false;

  void follow(const Point& other);
};

// This thread's own.
inline thread_local int current_gpu = 0;
inline thread_local size_t current_stream = 0;
inline thread_local bool records_events = false;

/// Prints it if SIMULATED_GPU_LOG is set.
void tell(const std::string& event);

void report_fault(const std::string& text);

/// As any CUDA call makes a context on its GPU.
void touch_gpu(int index);

size_t new_stream();
Point end_of(size_t stream);
void make_wait(size_t stream, const Point& point);
bool host_has_seen(const Point& point);
void host_wait(const Point& point);

/// The answer to a query. A thread that records no event only watches. It sees all work finish that is not stuck, which
/// orders nothing.
bool looks_finished(const Point& point);

/// Runs `deliver` once the host has waited for the present end of `stream`.
void when_host_sees(size_t stream, std::function<void()> deliver);

void get_stuck(size_t stream);
bool is_stuck(const Point& point);
void release_stuck_work();

/// Adds an operation to `stream`, whose accesses follow.
void begin_operation(size_t stream, double milliseconds = 0);
void note_access(size_t stream, const void* start, size_t bytes, bool writes, const std::string& operation);

void note_allocation(const void* start, size_t bytes);
void note_recorded_use(const void* start, size_t stream);
void note_free(const void* start);

/// As in CUDA's allocator, a block that was recorded on another stream counts until the host has seen that use end.
struct BytesInUse {
  int64_t now = 0;
  int64_t peak = 0;
};
BytesInUse bytes_in_use();
void reset_peak_bytes();

}  // namespace lockstep::testing::simulated
