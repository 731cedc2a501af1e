#include <cstring>
#include <map>
#include <mutex>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/alloc_cpu.h>

#include "simulated_gpu/memory.h"
#include "simulated_gpu/streams.h"

namespace lockstep::testing::simulated {
namespace {

/// Filled with what reads as NaN, or -1.
void* fresh_memory(size_t bytes) {
  touch_gpu(current_gpu);
  return std::memset(c10::alloc_cpu(std::max<size_t>(bytes, 1)), 0xFF, bytes);
}

struct GpuAllocator final : c10::DeviceAllocator {
  static void release(void* data) {
    note_free(data);
    c10::free_cpu(data);
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* const data = fresh_memory(bytes);
    note_allocation(data, bytes);
    return {data, data, release, c10::Device(c10::kPrivateUse1, static_cast<c10::DeviceIndex>(current_gpu))};
  }

  /// CUDA's ignores this for memory that it did not make.
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    if (data.get_deleter() == release) note_recorded_use(data.get(), stream.id());
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*index*/) override {
    const BytesInUse bytes = bytes_in_use();
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.active_bytes.front() = {.current = bytes.now, .peak = bytes.peak};
    return stats;
  }

  void resetPeakStats(c10::DeviceIndex /*index*/) override { reset_peak_bytes(); }
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  bool initialized() override { return true; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

struct PinnedAllocator final : c10::Allocator {
  static inline std::mutex mutex;
  static inline auto* const blocks = new std::map<uintptr_t, size_t>;

  static void release(void* data) {
    const std::scoped_lock lock(mutex);
    blocks->erase(reinterpret_cast<uintptr_t>(data));
    c10::free_cpu(data);
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* const data = fresh_memory(bytes);
    const std::scoped_lock lock(mutex);
    blocks->emplace(reinterpret_cast<uintptr_t>(data), bytes);
    return {data, data, release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

c10::DeviceAllocator& gpu_allocator() {
  static auto* const allocator = new GpuAllocator;
  return *allocator;
}

c10::Allocator& pinned_allocator() {
  static auto* const allocator = new PinnedAllocator;
  return *allocator;
}

bool is_pinned(const void* data) {
  const std::scoped_lock lock(PinnedAllocator::mutex);
  const auto address = reinterpret_cast<uintptr_t>(data);
  const auto after = PinnedAllocator::blocks->upper_bound(address);
  return after != PinnedAllocator::blocks->begin() && address < std::prev(after)->first + std::prev(after)->second;
}

at::Tensor access(const at::Tensor& tensor, size_t stream, bool writes, const std::string& operation) {
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.scalar_type());
  at::Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
  note_access(stream, tensor.data_ptr(), alias.storage().nbytes(), writes, operation);
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

}  // namespace lockstep::testing::simulated
