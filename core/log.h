#pragma once

#include <cstdint>
#include <string_view>

#include <lockstep/core/text.h>

/// Logging to standard error, through the spdlog logger named "lockstep". Debug and info lines come from rank 0, and
/// from the first rank of a subgroup while its latest collective was that group's. Warnings and errors come from any
/// rank, tagged with it. Arguments are joined as by `operator<<`. Thread-safe.
namespace lockstep::log {

enum class Level : uint8_t { Debug, Info, Warning, Error, Off };

/// Drops lines below `level`. The default is Info.
void set_level(Level level);

/// Whether every rank prints debug and info lines, tagged with its rank.
void set_all_ranks(bool enabled);

void write(Level level, std::string_view message);

template <class... Parts>
void debug(const Parts&... parts) {
  write(Level::Debug, detail::concat(parts...));
}

template <class... Parts>
void info(const Parts&... parts) {
  write(Level::Info, detail::concat(parts...));
}

template <class... Parts>
void warning(const Parts&... parts) {
  write(Level::Warning, detail::concat(parts...));
}

template <class... Parts>
void error(const Parts&... parts) {
  write(Level::Error, detail::concat(parts...));
}

}  // namespace lockstep::log

namespace lockstep::detail {

void set_log_rank(int rank);

/// A warning that every rank would give, from those that print info lines.
void warn_for_all_ranks(std::string_view message);

/// Whether this rank is the first of the group in which it now works, and so prints that group's info lines.
void set_leads_group(bool leads);

}  // namespace lockstep::detail
