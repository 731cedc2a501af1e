#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <lockstep/jobs/tasks/images/picture_set.h>

namespace lockstep::jobs {

bool is_named_as_tar(const std::filesystem::path& file);

/// As the shell expands `*`, or none.
std::vector<std::filesystem::path> paths_matching(const std::filesystem::path& pattern);

/// The files that a path stands for, which may have ranges such as {00..15}, and `*`. It throws if one is missing.
std::vector<std::filesystem::path> shards_matching(const std::filesystem::path& pattern);

/// The pictures in WebDataset's tars, which are named from `root`. The classes are the numbers in their "cls" files, in
/// order. Those count the lines of a classes.txt, if one lies beside the first tar or above it, up to `root`.
PictureSet index_shards(const std::filesystem::path& root, const std::vector<std::filesystem::path>& shards,
                        const std::filesystem::path& store);

}  // namespace lockstep::jobs
