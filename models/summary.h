#pragma once

#include <filesystem>
#include <ostream>

namespace lockstep::detail {

/// Checks an exported model's file without holding its weights, and writes what `lockstep inspect` shows of it. Returns
/// whether this build can run it.
bool summarise_model(const std::filesystem::path& path, std::ostream& out);

}  // namespace lockstep::detail
