#include <lockstep/core/mapping.h>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

namespace lockstep::detail {

std::shared_ptr<char> map_privately(const InputFile& file, uint64_t offset, uint64_t size, bool is_writable) {
  const uint64_t lead = offset % getpagesize();
  // Without NORESERVE, the kernel would refuse a file that is larger than memory.
  void* const page = mmap(nullptr, lead + size, is_writable ? PROT_READ | PROT_WRITE : PROT_READ,
                          MAP_PRIVATE | MAP_NORESERVE, file.descriptor(), static_cast<off_t>(offset - lead));
  if (page == MAP_FAILED) return nullptr;
  return {static_cast<char*>(page) + lead, [=](char* /*start*/) { munmap(page, lead + size); }};
}

bool may_have_written(const char* start, uint64_t size) {
  constexpr uint64_t kIsPresent = uint64_t{1} << 63U;
  constexpr uint64_t kIsSwapped = uint64_t{1} << 62U;
  constexpr uint64_t kIsOfFile = uint64_t{1} << 61U;
  const uint64_t first = reinterpret_cast<uintptr_t>(start) / getpagesize();
  const uint64_t last = (reinterpret_cast<uintptr_t>(start) + size - 1) / getpagesize();
  std::vector<uint64_t> pages(last - first + 1);
  const Descriptor table(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  const size_t bytes = pages.size() * sizeof(uint64_t);
  if (std::cmp_not_equal(pread(table.get(), pages.data(), bytes, static_cast<off_t>(first * sizeof(uint64_t))), bytes))
    return true;
  // The first write to a page replaces it with a copy, which belongs to no file.
  return std::ranges::any_of(
      pages, [](uint64_t page) { return (page & (kIsPresent | kIsSwapped)) != 0 && (page & kIsOfFile) == 0; });
}

}  // namespace lockstep::detail
