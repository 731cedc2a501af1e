#include <lockstep/core/error.h>
#include <lockstep/data/shards/tar_reader.h>
#include <lockstep/data/tar_images.h>

namespace lockstep::detail {

std::unique_ptr<TarReader> open_tar(const std::filesystem::path& /*path*/, TarPosition /*start*/,
                                    int64_t /*max_sample_bytes*/) {
  fail("this Lockstep cannot read tar shards. Build it with LOCKSTEP_WITH_ARCHIVES on");
}

}  // namespace lockstep::detail

void lockstep::scan_shard(const std::filesystem::path& shard,
                          const std::function<void(const TarSample&, const TarOffsets&)>& /*visit*/) {
  detail::open_tar(shard, {}, 0);
}
