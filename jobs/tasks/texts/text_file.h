#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include <lockstep/jobs/task.h>

namespace lockstep::jobs {

/// How texts of different lengths become a batch.
struct TextPadding {
  int64_t token;

  /// The bounds of a batch's length.
  int64_t least;
  int64_t most;

  /// Whether the model takes an `attention_mask`.
  bool has_mask;
};

/// Maps what `Tokens.save` in python/lockstep_jobs/tokens.py has written.
std::unique_ptr<Samples> open_text_file(const std::filesystem::path& file, const TextPadding& padding);

}  // namespace lockstep::jobs
