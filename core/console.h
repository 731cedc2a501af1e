#pragma once

#include <optional>
#include <string_view>

/// Standard error, shared between whole lines and one status line that is redrawn in place. Thread-safe.
namespace lockstep::detail::console {

/// The width of standard error, if it is a terminal that can redraw a line.
std::optional<int> terminal_columns();

/// Writes `line` and a newline in one call, so that other ranks' output cannot split it.
void write_line(std::string_view line);

/// Draws the status line, or erases it if `text` is empty. Only for a terminal.
void set_status(std::string_view text);

}  // namespace lockstep::detail::console
