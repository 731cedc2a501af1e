#pragma once

#include <filesystem>
#include <optional>
#include <ostream>

namespace lockstep::detail {

/// Checks an exported model's file without holding its weights, and writes what `lockstep inspect` shows of it, with
/// the memory that training on so many `ranks` needs. Returns whether this build can run it.
bool summarise_model(const std::filesystem::path& path, std::optional<int64_t> ranks, std::ostream& out);

}  // namespace lockstep::detail
