#pragma once

// Folders whose names differ only in case, spacing or Unicode form are one class. Python, which has Unicode's tables,
// is called only for names that are not in ASCII.

#include <lockstep/jobs/task.h>
#include <lockstep/jobs/tasks/images/picture_notes.h>
#include <lockstep/jobs/tasks/images/picture_set.h>

namespace lockstep::jobs {

/// Joins such classes, and drops those without pictures. It throws unless two remain.
void settle_classes(PictureSet& train, const Python& python, PictureNotes& notes);

/// Gives the set these classes in place of its own, which must be among them. It needs no Python if they are spelt
/// alike.
void adopt_classes(PictureSet& set, const std::vector<std::string>& classes, const Python& python);

/// Moves that share of each class into a new set. Copies of a file stay together, and no class leaves `train` whole.
PictureSet hold_out(PictureSet& train, double share, uint64_t seed);

void note_classes(const PictureSet& train, const PictureSet& validation, PictureNotes& notes);

}  // namespace lockstep::jobs
