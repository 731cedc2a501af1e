#include <lockstep/distributed/backends/shared_regions.h>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include <lockstep/core/error.h>
#include <lockstep/core/file.h>
#include <lockstep/distributed/backends/butterfly.h>

namespace lockstep::detail {
namespace {

/// How another process finds a region, and makes sure that it is the one meant.
struct Address {
  int64_t process = 0;
  int64_t descriptor = 0;
  uint64_t device = 0;
  uint64_t inode = 0;
};

template <class Value>
std::vector<Value> all_gather_value(Collectives& ranks, const Value& own) {
  std::vector<Value> values(ranks.size(), own);
  const Buffer buffer = Buffer::of_bytes(values.data(), values.size() * sizeof(Value));
  ranks.all_gather(buffer, Partition::even(buffer.count, ranks.size()));
  return values;
}

Descriptor create_region(size_t bytes) {
  // Growing a file past this limit would raise SIGXFSZ.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes) {
    fail("'ulimit -f' allows ", limit.rlim_cur, " bytes, and ", bytes, " are needed");
  }
  Descriptor region(memfd_create("lockstep", MFD_CLOEXEC));
  if (!region) fail_with_errno("memfd_create failed");
  // Reserving the pages now turns a later SIGBUS into an error.
  while (fallocate(region.get(), 0, 0, static_cast<off_t>(bytes)) != 0) {
    if (errno != EINTR) fail_with_errno("cannot reserve ", bytes, " bytes");
  }
  return region;
}

Address address_of(const Descriptor& region) {
  struct stat status{};
  if (fstat(region.get(), &status) != 0) fail_with_errno("fstat failed");
  return {getpid(), region.get(), status.st_dev, status.st_ino};
}

std::shared_ptr<std::byte> map_region(const Address& address, size_t bytes) {
  const std::string path = concat("/proc/", address.process, "/fd/", address.descriptor);
  struct stat status{};
  if (stat(path.c_str(), &status) != 0 || status.st_dev != address.device || status.st_ino != address.inode) {
    fail("the ranks cannot see each other in /proc");
  }
  const Descriptor region(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!region) fail_with_errno("cannot open ", path);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, region.get(), 0);
  if (start == MAP_FAILED) fail_with_errno("cannot map ", bytes, " bytes");
  madvise(start, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(start), [bytes](std::byte* mapped) { munmap(mapped, bytes); }};
}

using ObstacleText = std::array<char, 160>;

ObstacleText cut_to_size(const std::string& obstacle) {
  ObstacleText text{};
  obstacle.copy(text.data(), text.size() - 1);
  return text;
}

std::string first_obstacle(Collectives& ranks, const std::string& obstacle) {
  for (const ObstacleText& reported : all_gather_value(ranks, cut_to_size(obstacle))) {
    if (reported.front() != '\0') return reported.data();
  }
  return "";
}

}  // namespace

std::string agree_on_obstacle(const Peers& peers, const std::string& obstacle) {
  ObstacleText text = cut_to_size(obstacle);
  merge_over(peers, Buffer::of_bytes(text.data(), text.size()), [](std::byte* lower, const std::byte* higher) {
    if (*lower == std::byte{0}) std::memcpy(lower, higher, sizeof(ObstacleText));
  });
  return text.data();
}

SharedRegions share_regions(Collectives& ranks, size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  SharedRegions regions;
  Descriptor own;  // It stays open until every rank has mapped it.
  Address own_address;
  try {
    own = create_region(bytes);
    own_address = address_of(own);
  } catch (const Error& error) {
    regions.obstacle = error.what();
  }
  regions.obstacle = first_obstacle(ranks, regions.obstacle);
  if (!regions.obstacle.empty()) return regions;

  const std::vector<Address> addresses = all_gather_value(ranks, own_address);
  try {
    for (const Address& address : addresses) regions.by_rank.push_back(map_region(address, bytes));
  } catch (const Error& error) {
    regions.obstacle = error.what();
  }
  regions.obstacle = first_obstacle(ranks, regions.obstacle);
  if (!regions.obstacle.empty()) regions.by_rank.clear();
  return regions;
}

}  // namespace lockstep::detail
