#include <malloc.h>
#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <mutex>
#include <unordered_map>

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>

#include <lockstep/core/environment.h>
#include <lockstep/distributed/startup/process_setup.h>

namespace lockstep::detail {
namespace {

constexpr size_t kLargestInHeap = size_t{32} << 20U;  // glibc's limit

/// Such a block is mapped anew each time, and faulting it in by small pages takes longer than most operators.
c10::DataPtr in_huge_pages(size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20U;
  c10::DataPtr memory = c10::GetDefaultCPUAllocator()->allocate(bytes);
  void* start = memory.get();
  std::align(kHugePage, kHugePage, start, bytes);
  madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return memory;
}

/// glibc's `posix_memalign` wants more room than it hands out, so a freed tensor's memory is too small for the next of
/// its size, and the heap grows by a multiple of what is in use. Blocks from `malloc` fit again exactly.
class ReusingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    constexpr size_t kLeastThatMatters = size_t{64} << 10U;
    if (bytes >= kLargestInHeap) return in_huge_pages(bytes);
    size_t room = bytes + c10::gAlignment;
    void* const block = bytes >= kLeastThatMatters ? std::malloc(room) : nullptr;
    if (block == nullptr) return c10::GetDefaultCPUAllocator()->allocate(bytes);
    void* start = block;
    std::align(c10::gAlignment, bytes, start, room);
    c10::profiledCPUMemoryReporter().New(start, bytes);
    const std::scoped_lock lock(mutex_);
    blocks_[start] = block;
    return {start, start, &release, c10::kCPU};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* destination, const void* source, size_t count) const override {
    default_copy_data(destination, source, count);
  }

  static ReusingAllocator& instance() {
    static auto* const allocator = new ReusingAllocator;  // Tensors may outlive the static objects.
    return *allocator;
  }

 private:
  /// It also gets what the default allocator has made.
  static void release(void* start) {
    std::unique_lock lock(instance().mutex_);
    const auto own = instance().blocks_.extract(start);
    lock.unlock();
    if (!own) return c10::GetDefaultCPUAllocator()->raw_deallocate(start);
    c10::profiledCPUMemoryReporter().Delete(start);
    std::free(own.mapped());
  }

  std::mutex mutex_;
  std::unordered_map<void*, void*> blocks_;  ///< By the aligned address within each.
};

}  // namespace

void tune_allocator() {
#ifdef __GLIBC__
  if (!process_variable("MALLOC_MMAP_THRESHOLD_")) mallopt(M_MMAP_THRESHOLD, kLargestInHeap);
  if (!process_variable("MALLOC_TRIM_THRESHOLD_")) mallopt(M_TRIM_THRESHOLD, 1 << 30);
  if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) c10::SetCPUAllocator(&ReusingAllocator::instance());
#endif
}

}  // namespace lockstep::detail
