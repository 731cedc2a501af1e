#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include <lockstep/core/text.h>

namespace lockstep::jobs {

/// Sentences on what was found in the data, and on what was left out.
using PictureNotes = std::vector<std::string>;

/// "1 picture", or "2 pictures".
inline std::string number_of_pictures(int64_t count) {
  return std::to_string(count) + (count == 1 ? " picture" : " pictures");
}

/// As "a, b, and 7 more".
inline std::string first_few_of(const std::vector<std::string>& items, size_t most = 5,
                                const std::string& separator = ", ") {
  std::string text;
  for (size_t place = 0; place < std::min(items.size(), most); ++place)
    text += (place == 0 ? "" : separator) + items[place];
  return items.size() > most ? text + separator + "and " + std::to_string(items.size() - most) + " more" : text;
}

/// Adds `start` and the first few `items` as a sentence, if there are any.
inline void note_any(PictureNotes& notes, const std::string& start, const std::vector<std::string>& items) {
  if (!items.empty()) notes.push_back(start + ": " + first_few_of(items) + '.');
}

}  // namespace lockstep::jobs
