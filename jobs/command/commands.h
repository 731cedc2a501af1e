#pragma once

#include <string>
#include <string_view>
#include <vector>

// Each command takes the words after its name, and returns the exit status. It throws an Error for the user's mistake.

namespace lockstep::jobs {

using CommandWords = std::vector<std::string>;

int train_command(const CommandWords& words);
int prepare_command(const CommandWords& words);
int predict_command(const CommandWords& words);
int evaluate_command(const CommandWords& words);

/// A rank that `train_command` has started, in a folder that it has set up and locked.
int rank_command(const CommandWords& words);

void print_mistake(std::string_view message);

}  // namespace lockstep::jobs
