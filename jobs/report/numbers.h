#pragma once

// Numbers as the report writes them. One that is not finite is a dash.

#include <string>

namespace lockstep::jobs {

/// As in "0.6931", "250" or "1.5e-4".
std::string significant(double value, int digits = 4);

/// As in "12,500".
std::string grouped(double count);

/// As in "87.5%", which is 0% or 100% only if `share` is.
std::string percentage(double share);

/// As in "0.42 s", "3 min 20 s" or "2 h 5 min".
std::string time_span(double seconds);

}  // namespace lockstep::jobs
