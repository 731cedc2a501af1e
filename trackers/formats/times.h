#pragma once

#include <cstdint>
#include <string>

namespace lockstep::detail {

/// Seconds since 1970.
double wall_time();

inline int64_t to_milliseconds(double time) {
  return static_cast<int64_t>(time * 1000);
}

/// `time` in UTC, by a pattern of `strftime`.
std::string format_time(double time, const char* pattern);

/// Such as "2026-12-25 07:45:38.000001+00:00".
std::string precise_time(double time);

}  // namespace lockstep::detail
