#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace lockstep::jobs {

/// A checksum of what a file, a folder or a pattern of shards holds, wherever that lies, or nothing if it is absent.
/// It passes over litter, notes, logs `out` and other runs. The cost is bounded, but for the listing of names.
std::optional<std::string> fingerprint_of_source(const std::string& source, const std::filesystem::path& out);

}  // namespace lockstep::jobs
