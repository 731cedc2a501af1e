#include <lockstep/jobs/tasks/images/inspection.h>

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <unordered_map>
#include <utility>

#include <lockstep/data/image.h>

namespace lockstep::jobs {
namespace {

/// Why it cannot be used, or nothing.
std::string inspect_picture(const PictureSet& set, Picture& picture) try {
  // Making the shorter side of such a strip large enough would take gigabytes.
  constexpr int64_t kMostLengthOverWidth = 1000;
  std::string bytes = set.bytes_of(picture);
  picture.checksum = std::hash<std::string>()(bytes);
  Image image = Image::from_bytes(std::move(bytes), set.path_of(picture));
  if (std::max(image.height(), image.width()) > kMostLengthOverWidth * std::min(image.height(), image.width()))
    throw Error(quote(set.path_of(picture)), " is too narrow, with ", image.width(), " x ", image.height(), " pixels");
  // To reach both of these pixels, whichever way it is turned, a decoder passes over all data but computes little.
  Image last = image;
  last.crop({image.height() - 1, image.width() - 1, 1, 1});
  image.crop({0, 0, 1, 1});
  last.pixels();
  image.pixels();
  return "";
} catch (const Error& error) {
  return error.what();
}

}  // namespace

std::vector<std::string> remove_damaged_pictures(PictureSet& set) {
  std::vector<std::string> faults(set.pictures.size());
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> readers(usable_cores());
  for (std::future<void>& reader : readers) {
    reader = std::async(std::launch::async, [&] {
      for (size_t index = next++; index < faults.size(); index = next++)
        faults[index] = inspect_picture(set, set.pictures[index]);
    });
  }
  for (std::future<void>& reader : readers) reader.get();

  for (size_t index = 0; Picture& picture : std::exchange(set.pictures, {})) {
    if (faults[index++].empty()) set.pictures.push_back(std::move(picture));
  }
  std::erase(faults, "");
  return faults;
}

void note_copies(const PictureSet& train, const PictureSet& validation, PictureNotes& notes) {
  std::unordered_map<uint64_t, const Picture*> originals;
  const auto pair_of = [](const Picture& copy, const Picture& original) {
    return quote(copy.name) + " as " + quote(original.name);
  };
  std::vector<std::string> in_two_classes;
  for (const Picture& picture : train.pictures) {
    const Picture& original = *originals.try_emplace(picture.checksum, &picture).first->second;
    if (original.label != picture.label) in_two_classes.push_back(pair_of(picture, original));
  }
  note_any(notes, "The same file is in two classes, for " + number_of_pictures(std::ssize(in_two_classes)),
           in_two_classes);

  std::vector<std::string> leaked;
  for (const Picture& picture : validation.pictures) {
    if (originals.contains(picture.checksum)) leaked.push_back(pair_of(picture, *originals.at(picture.checksum)));
  }
  if (leaked.size() == validation.pictures.size()) {
    notes.emplace_back("The scores are those of the training data, which has every picture of the validation.");
    return;
  }
  note_any(notes,
           "The scores will be too good, since training has a copy of " + std::to_string(leaked.size()) +
               " of the validation's " + number_of_pictures(std::ssize(validation.pictures)),
           leaked);
}

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace lockstep::jobs
