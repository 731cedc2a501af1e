#pragma once

#include <string_view>

#include <nlohmann/json.hpp>

namespace lockstep::detail {

/// Parses JSON from a file that cannot be trusted. Refuses repeated keys and nesting past `max_depth` before it
/// builds anything.
nlohmann::json parse_json(std::string_view text, size_t max_depth);

}  // namespace lockstep::detail
