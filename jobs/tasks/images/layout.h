#pragma once

// Which of the user's folders and tars are which split, and which are classes.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/jobs/tasks/images/picture_notes.h>
#include <lockstep/jobs/tasks/images/picture_set.h>

namespace lockstep::jobs {

/// The folder from which the pictures of `data` are named. `data` is a folder, a tar, or a pattern of tars,
/// and must exist.
std::filesystem::path root_of_pictures(const std::filesystem::path& data);

/// The classes are named as the data spells them.
struct FoundPictures {
  PictureSet train;
  std::optional<PictureSet> validation = {};

  /// Whether the data has a split for validation, wanted or not.
  bool has_own_split = false;
};

/// The training split of `data`, or all of it if it has no splits. If `wants_validation`, also its validation split,
/// or else its test split, if one has labels. Compressed tars are unpacked into `store`.
FoundPictures find_training_pictures(const std::filesystem::path& data, bool wants_validation,
                                     const std::filesystem::path& store, PictureNotes& notes);

/// That validation or test split, or all of `data` if it has no splits.
PictureSet find_validation_pictures(const std::filesystem::path& data, const std::filesystem::path& store,
                                    PictureNotes& notes);

/// Files, and all pictures under folders, in the order given.
PictureSet find_unlabelled_pictures(const std::vector<std::string>& sources);

}  // namespace lockstep::jobs
