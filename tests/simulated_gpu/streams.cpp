#include <algorithm>
#include <bitset>
#include <condition_variable>
#include <iostream>
#include <map>
#include <mutex>
#include <utility>

#include <lockstep/core/environment.h>
#include <lockstep/core/text.h>

#include "simulated_gpu/simulated_gpu.h"
#include "simulated_gpu/streams.h"

namespace lockstep::testing::simulated {
namespace {

using detail::concat;

struct Access {
  uintptr_t start, end;
  bool writes;
  size_t stream;
  uint64_t number;  ///< Of the operation in its stream.
  std::string operation;

  [[nodiscard]] bool precedes(const Point& point) const { return point.operations[stream] >= number; }
};

struct Block {
  size_t bytes;
  size_t home;  ///< The stream on which the allocator hands it out again, without any wait.
  std::bitset<kStreams> recorded;
  std::vector<Access> accesses;
};

struct Gpu {
  std::recursive_mutex mutex;
  std::condition_variable_any released;
  bool is_released = false;
  int used_gpu = -1;
  size_t stream_count = 1;
  std::array<Point, kStreams> streams;
  Point host;
  int64_t host_waits = 0;
  std::vector<std::pair<Point, std::function<void()>>> deliveries;
  std::map<uintptr_t, Block> blocks;
  BytesInUse bytes;
  std::vector<std::string> faults;
};

/// Never destroyed, since tensors can be freed at exit.
Gpu& gpu() {
  static Gpu* const instance = new Gpu;
  return *instance;
}

}  // namespace

void Point::follow(const Point& other) {
  for (size_t stream = 0; stream < kStreams; ++stream) {
    operations[stream] = std::max(operations[stream], other.operations[stream]);
  }
  milliseconds = std::max(milliseconds, other.milliseconds);
  is_stuck = is_stuck || other.is_stuck;
}

void tell(const std::string& event) {
  static const bool is_wanted = detail::process_variable("SIMULATED_GPU_LOG").has_value();
  if (is_wanted) std::cerr << concat("simulated GPU: ", event, '\n');
}

void report_fault(const std::string& text) {
  const std::scoped_lock lock(gpu().mutex);
  if (std::ranges::count(gpu().faults, text) == 0) gpu().faults.push_back(text);
}

std::vector<std::string> take_faults() {
  const std::scoped_lock lock(gpu().mutex);
  return std::exchange(gpu().faults, {});
}

void touch_gpu(int index) {
  const std::scoped_lock lock(gpu().mutex);
  if (gpu().used_gpu < 0) gpu().used_gpu = index;
  if (gpu().used_gpu != index) report_fault(concat("a process on GPU ", gpu().used_gpu, " touched GPU ", index));
}

size_t new_stream() {
  const std::scoped_lock lock(gpu().mutex);
  return 1 + (gpu().stream_count++ - 1) % (kStreams - 1);
}

Point end_of(size_t stream) {
  const std::scoped_lock lock(gpu().mutex);
  gpu().streams.at(stream).follow(gpu().host);
  return gpu().streams[stream];
}

void make_wait(size_t stream, const Point& point) {
  const std::scoped_lock lock(gpu().mutex);
  gpu().streams.at(stream).follow(point);
}

bool host_has_seen(const Point& point) {
  const std::scoped_lock lock(gpu().mutex);
  return std::ranges::equal(gpu().host.operations, point.operations, std::greater_equal());
}

void host_wait(const Point& point) {
  std::unique_lock lock(gpu().mutex);
  ++gpu().host_waits;
  tell("the host waits");
  gpu().released.wait(lock, [&] { return !is_stuck(point); });
  gpu().host.follow(point);
  std::vector<std::function<void()>> due;
  std::erase_if(gpu().deliveries, [&](const auto& delivery) {
    if (host_has_seen(delivery.first)) due.push_back(delivery.second);
    return host_has_seen(delivery.first);
  });
  for (const auto& deliver : due) deliver();
}

bool looks_finished(const Point& point) {
  return records_events ? host_has_seen(point) : !is_stuck(point);
}

int64_t host_waits() {
  const std::scoped_lock lock(gpu().mutex);
  return gpu().host_waits;
}

void when_host_sees(size_t stream, std::function<void()> deliver) {
  const std::scoped_lock lock(gpu().mutex);
  gpu().deliveries.emplace_back(end_of(stream), std::move(deliver));
}

void get_stuck(size_t stream) {
  const std::scoped_lock lock(gpu().mutex);
  begin_operation(stream);
  gpu().streams[stream].is_stuck = true;
}

bool is_stuck(const Point& point) {
  const std::scoped_lock lock(gpu().mutex);
  return point.is_stuck && !gpu().is_released;
}

void release_stuck_work() {
  const std::scoped_lock lock(gpu().mutex);
  gpu().is_released = true;
  gpu().released.notify_all();
}

void begin_operation(size_t stream, double milliseconds) {
  const std::scoped_lock lock(gpu().mutex);
  Point& end = gpu().streams.at(stream);
  end.follow(gpu().host);
  ++end.operations[stream];
  end.milliseconds += milliseconds;
}

void queue_work(double milliseconds) {
  begin_operation(current_stream, milliseconds);
}

void queue_endless_work() {
  get_stuck(current_stream);
}

void note_access(size_t stream, const void* start, size_t bytes, bool writes, const std::string& operation) {
  if (bytes == 0) return;
  const std::scoped_lock lock(gpu().mutex);
  const Point& now = gpu().streams[stream];
  const auto first = reinterpret_cast<uintptr_t>(start);
  const Access access{first, first + bytes, writes, stream, now.operations[stream], operation};
  auto block = gpu().blocks.upper_bound(first);
  if (block == gpu().blocks.begin() || access.end > std::prev(block)->first + std::prev(block)->second.bytes) {
    return report_fault(operation + " touches memory that is not the GPU's");
  }
  std::vector<Access>& accesses = std::prev(block)->second.accesses;
  for (const Access& earlier : accesses) {
    if (earlier.start < access.end && access.start < earlier.end && (writes || earlier.writes) &&
        !earlier.precedes(now)) {
      report_fault(concat("a missing wait: ", operation, writes ? " writes" : " reads", " on stream ", stream, " what ",
                          earlier.operation, earlier.writes ? " writes" : " reads", " on stream ", earlier.stream));
    }
  }
  std::erase_if(accesses, [&](const Access& earlier) {
    return access.start <= earlier.start && earlier.end <= access.end && earlier.precedes(now) &&
           (writes || !earlier.writes);
  });
  accesses.push_back(access);
}

void note_allocation(const void* start, size_t bytes) {
  const std::scoped_lock lock(gpu().mutex);
  gpu().blocks[reinterpret_cast<uintptr_t>(start)] = {bytes, current_stream};
  gpu().bytes.now += static_cast<int64_t>(bytes);
  gpu().bytes.peak = std::max(gpu().bytes.peak, gpu().bytes.now);
}

void note_recorded_use(const void* start, size_t stream) {
  const std::scoped_lock lock(gpu().mutex);
  gpu().blocks.at(reinterpret_cast<uintptr_t>(start)).recorded.set(stream);
}

void note_free(const void* start) {
  const std::scoped_lock lock(gpu().mutex);
  const Block block = std::move(gpu().blocks.extract(reinterpret_cast<uintptr_t>(start)).mapped());
  Point safe = end_of(block.home);
  for (size_t stream = 0; stream < kStreams; ++stream) {
    if (block.recorded[stream]) safe.follow(end_of(stream));
  }
  for (const Access& access : block.accesses) {
    if (access.precedes(safe)) continue;
    report_fault(concat("a missing recordStream: memory of stream ", block.home, " was freed while ", access.operation,
                        " uses it on stream ", access.stream));
  }
  const auto give_back = [bytes = static_cast<int64_t>(block.bytes)] { gpu().bytes.now -= bytes; };
  if (std::bitset(block.recorded).reset(block.home).none()) return give_back();
  gpu().deliveries.emplace_back(safe, give_back);
}

BytesInUse bytes_in_use() {
  const std::scoped_lock lock(gpu().mutex);
  return gpu().bytes;
}

void reset_peak_bytes() {
  const std::scoped_lock lock(gpu().mutex);
  gpu().bytes.peak = gpu().bytes.now;
}

}  // namespace lockstep::testing::simulated
