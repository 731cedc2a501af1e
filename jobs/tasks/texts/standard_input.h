#pragma once

#include <algorithm>
#include <iostream>
#include <iterator>

#include <lockstep/core/file.h>
#include <lockstep/jobs/task.h>

namespace lockstep::jobs {

/// The data's sources, with a file of the standard input in place of "-". Python cannot read that itself.
inline std::vector<std::string> with_standard_input(const NewData& data) {
  std::vector<std::string> sources = data.sources;
  if (const auto dash = std::ranges::find(sources, "-"); dash != sources.end()) {
    *dash = data.scratch / "standard input";
    write_file(*dash, std::string(std::istreambuf_iterator<char>(std::cin), {}));
  }
  return sources;
}

}  // namespace lockstep::jobs
