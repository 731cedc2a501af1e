#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include <lockstep/jobs/task.h>

namespace lockstep::jobs {

/// How a language model takes several samples: end to end in one row, or else in a row each.
struct TokenLayout {
  bool is_packed;
  int64_t padding_token;
};

/// Maps a folder's tokens.int32, which has all samples end to end, learnt.uint8, which says of each token whether it is
/// a label, and starts.int64, which has the start of each sample and the end of the last.
std::unique_ptr<Samples> open_token_files(const std::filesystem::path& folder, const TokenLayout& layout);

}  // namespace lockstep::jobs
