#include <lockstep/core/error.h>
#include <lockstep/data/shards/tar_reader.h>

namespace lockstep::detail {

std::unique_ptr<TarReader> open_tar(const std::filesystem::path& /*path*/, TarPosition /*start*/,
                                    int64_t /*max_sample_bytes*/) {
  fail("this Lockstep cannot read tar shards. Build it with LOCKSTEP_WITH_ARCHIVES on");
}

}  // namespace lockstep::detail
