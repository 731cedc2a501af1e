#pragma once

#include <string_view>

#include <nlohmann/json.hpp>

namespace lockstep::detail {

/// Parses JSON from a file that cannot be trusted. Refuses repeated keys and nesting past `max_depth` before it
/// builds anything.
nlohmann::json parse_json(std::string_view text, size_t max_depth);

/// One line of JSON, in which bytes that are not UTF-8 are replaced rather than refused.
inline std::string json_text(const nlohmann::json& value) {
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace lockstep::detail
