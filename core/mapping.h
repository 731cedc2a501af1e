#pragma once

#include <cstdint>
#include <memory>

#include <lockstep/core/file.h>

namespace lockstep::detail {

/// Maps `size` bytes of a file, which stay mapped while the pointer has a copy. Processes share each page until they
/// write to it, and no write reaches the file. On failure it returns null and leaves the reason in `errno`.
std::shared_ptr<char> map_privately(const InputFile& file, uint64_t offset, uint64_t size, bool is_writable);

/// Whether this process may have written to such memory, by any means. It asks the kernel, and reads none of it.
bool may_have_written(const char* start, uint64_t size);

}  // namespace lockstep::detail
