#pragma once

#include <vector>

#include <lockstep/jobs/tasks/images/picture_notes.h>
#include <lockstep/jobs/tasks/images/picture_set.h>

namespace lockstep::jobs {

/// Reads every picture on all cores, and gives it its checksum. It removes those that cannot be decoded, and returns
/// why for each.
std::vector<std::string> remove_damaged_pictures(PictureSet& set);

/// Tells of identical files that are in two classes, or in both sets.
void note_copies(const PictureSet& train, const PictureSet& validation, PictureNotes& notes);

/// The cores that this process may run on.
int usable_cores();

}  // namespace lockstep::jobs
