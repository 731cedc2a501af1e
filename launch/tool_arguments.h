#pragma once

#include <filesystem>
#include <iostream>
#include <optional>
#include <vector>

#include <CLI/CLI.hpp>

#include <lockstep/core/exit_status.h>
#include <lockstep/formats/checkpoint_format.h>

namespace lockstep::launch {

/// Returns the exit status if the command is not to run, after printing its help or what is wrong.
inline std::optional<int> parse_command(CLI::App& app, int argc, const char* const* argv) {
  try {
    app.parse(argc, argv);
    return std::nullopt;
  } catch (const CLI::Success&) {
    std::cout << app.help();
    return kExitSuccess;
  } catch (const CLI::ParseError& error) {
    std::cerr << printable(error.what()) << "\n\n" << app.help();
    return kExitUsage;
  }
}

/// The checkpoint that `folder` is, or those that it or its folder "checkpoints" holds, newest first.
inline std::vector<std::filesystem::path> checkpoints_at(const std::filesystem::path& folder) {
  if (exists(folder / detail::kManifestName) || exists(detail::part_path(folder, detail::kEnginePart))) return {folder};
  std::vector<detail::CheckpointEntry> entries = detail::list_checkpoints(folder);
  if (entries.empty()) entries = detail::list_checkpoints(folder / "checkpoints");
  if (entries.empty()) detail::fail(quote(folder.string()), " is not a checkpoint, and holds none");
  std::vector<std::filesystem::path> paths;
  paths.reserve(entries.size());
  for (const detail::CheckpointEntry& entry : entries) paths.push_back(entry.path);
  return paths;
}

}  // namespace lockstep::launch
