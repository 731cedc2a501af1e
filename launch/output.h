#pragma once

#include <functional>
#include <string_view>

namespace lockstep::launch {

// The launcher's output is queued, so that a reader who has stopped reading cannot keep it from passing on signals.

/// Prints one of the launcher's own lines.
void say(std::string_view message);

/// Queues `text` for a descriptor. On a terminal, it first erases any progress bar that the cursor stands on.
void write_to(int destination, bool is_terminal, std::string_view text);

/// Writes as much of the queue as the readers take at once. Returns the number of bytes that are left.
size_t write_queued();

/// Runs a command, says what it throws, and flushes the output.
int status_of(const std::function<int()>& command);

}  // namespace lockstep::launch
