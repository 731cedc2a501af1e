#include <lockstep/jobs/tasks/images/picture_classes.h>

#include <algorithm>
#include <cctype>
#include <sstream>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include <lockstep/data/splits.h>

namespace lockstep::jobs {
namespace {

struct ClassSpellings {
  std::vector<std::string> tidy;

  /// Equal for the names of one class.
  std::vector<std::string> keys;
};

std::string with_single_spaces(const std::string& name) {
  std::istringstream words(name);
  std::string tidy;
  for (std::string word; words >> word;) tidy += (tidy.empty() ? "" : " ") + word;
  return tidy;
}

ClassSpellings spellings_of(const std::vector<std::string>& names, const PictureSet& set, const Python& python) {
  ClassSpellings spellings{names, names};
  bool is_ascii = true;
  for (const std::string& name : names) {
    is_ascii = is_ascii && std::ranges::all_of(name, [](unsigned char byte) { return byte < 0x80; });
    try {
      static_cast<void>(Json(name).dump());
    } catch (const Json::type_error&) {
      throw Error("the name of the class ", Json(name).dump(-1, ' ', false, Json::error_handler_t::replace), " in ",
                  quote(set.root.string()), " is not in UTF-8, as happens with zip files from Windows. Rename it");
    }
  }
  if (!is_ascii) {
    const Json answer = python("normalize_names", {{"names", names}}, set.store);
    spellings = {answer.at("composed"), answer.at("folded")};
  }
  for (size_t place = 0; place < names.size(); ++place) {
    const std::string& tidy = spellings.tidy[place] = with_single_spaces(spellings.tidy[place]);
    std::string& key = spellings.keys[place];
    for (char& byte : key) byte = byte == '_' ? ' ' : static_cast<char>(std::tolower(byte & 0xFF));
    // In a set of letters, 'a' and 'A' are two classes.
    const bool is_letter = std::ranges::count_if(tidy, [](char byte) { return (byte & 0xC0) != 0x80; }) == 1;
    key = is_letter ? tidy : with_single_spaces(key);
  }
  return spellings;
}

void relabel(PictureSet& set, const std::vector<int64_t>& labels, std::vector<std::string> classes) {
  for (Picture& picture : set.pictures) picture.label = labels[picture.label];
  set.classes = std::move(classes);
}

/// The place of each of `names` among `known`, or -1.
std::vector<int64_t> places_among(std::span<const std::string> known, std::span<const std::string> names) {
  std::unordered_map<std::string_view, int64_t> index;
  for (int64_t place = 0; const std::string& name : known) index.try_emplace(name, place++);
  std::vector<int64_t> places;
  for (const std::string& name : names) places.push_back(index.contains(name) ? index.at(name) : -1);
  return places;
}

}  // namespace

void settle_classes(PictureSet& train, const Python& python, PictureNotes& notes) {
  const auto [tidy, keys] = spellings_of(train.classes, train, python);
  const std::vector<int64_t> sizes = train.class_sizes();
  std::unordered_map<std::string, int64_t> label_by_key;
  std::vector<int64_t> labels(sizes.size());
  std::vector<std::string> classes;
  std::vector<std::string> joined;
  for (size_t old = 0; old < sizes.size(); ++old) {
    if (sizes[old] == 0) continue;
    const auto [known, is_new] = label_by_key.try_emplace(keys[old], std::ssize(classes));
    labels[old] = known->second;
    if (is_new) {
      classes.push_back(tidy[old]);
    } else {
      joined.push_back(quote(train.classes[old]) + " with " + quote(classes[labels[old]]));
    }
  }
  if (classes.size() < 2) {
    throw Error(quote(train.root.string()), " has only one class to train on, ", quote(classes.at(0)),
                ". A classifier needs two or more, each in a folder of its own");
  }
  note_any(notes, "Joined, as their names differ only in case, spacing or Unicode form", joined);
  relabel(train, labels, std::move(classes));
}

void adopt_classes(PictureSet& set, const std::vector<std::string>& classes, const Python& python) {
  std::vector<int64_t> labels = places_among(classes, set.classes);
  if (std::ranges::count(labels, -1) > 0) {
    std::vector<std::string> names = classes;
    names.insert(names.end(), set.classes.begin(), set.classes.end());
    const std::vector<std::string> keys = spellings_of(names, set, python).keys;
    labels = places_among(std::span(keys).first(classes.size()), std::span(keys).subspan(classes.size()));
  }
  std::vector<std::string> unknown;
  for (size_t old = 0; old < labels.size(); ++old) {
    if (labels[old] < 0) unknown.push_back(quote(set.classes[old]));
  }
  if (!unknown.empty()) {
    std::vector<std::string> known(classes.size());
    std::ranges::transform(classes, known.begin(), quote);
    throw Error("the validation data in ", quote(set.root.string()),
                " has classes that the training data lacks: ", first_few_of(unknown),
                ". Rename or remove them. The classes for training are ", first_few_of(known));
  }
  relabel(set, labels, classes);
}

PictureSet hold_out(PictureSet& train, double share, uint64_t seed) {
  // A file that is in two classes has no right answer, so it cannot score a model.
  std::unordered_map<uint64_t, int64_t> label_of_file;
  for (const Picture& picture : train.pictures) {
    int64_t& label = label_of_file.try_emplace(picture.checksum, picture.label).first->second;
    if (label != picture.label) label = -1;
  }
  std::vector<int64_t> files_in_class(train.classes.size());
  for (const auto& [checksum, label] : label_of_file) {
    if (label >= 0) ++files_in_class[label];
  }
  std::vector<uint64_t> files;
  std::vector<int64_t> labels;
  for (const Picture& picture : train.pictures) {
    const int64_t label = std::exchange(label_of_file.at(picture.checksum), -1);
    if (label < 0 || files_in_class[label] < 2) continue;
    files.push_back(picture.checksum);
    labels.push_back(label);
  }
  if (files.empty()) {
    throw Error(quote(train.root.string()),
                " has no class with two different pictures, so none can be kept for validation. Add pictures, or name "
                "others with validation=FOLDER");
  }

  share = std::max(share, 1 / static_cast<double>(files.size()));
  std::unordered_set<uint64_t> held;
  const std::vector<std::vector<int64_t>> parts = stratified_split(labels, {1 - share, share}, seed);
  for (const int64_t file : parts[1]) {
    if (--files_in_class[labels[file]] > 0) held.insert(files[file]);
  }
  PictureSet validation{train.root, train.store, train.classes};
  for (Picture& picture : std::exchange(train.pictures, {}))
    (held.contains(picture.checksum) ? validation : train).pictures.push_back(std::move(picture));
  return validation;
}

void note_classes(const PictureSet& train, const PictureSet& validation, PictureNotes& notes) {
  constexpr size_t kMostNamed = 20;
  const std::vector<int64_t> trained = train.class_sizes();
  const std::vector<int64_t> scored = validation.class_sizes();
  std::vector<std::string> counts;
  std::vector<std::string> unscored;
  for (size_t label = 0; label < trained.size(); ++label) {
    const std::string name = quote(train.classes[label]);
    counts.push_back(name + ' ' + std::to_string(trained[label]) + " + " + std::to_string(scored[label]));
    if (scored[label] == 0) unscored.push_back(name);
  }
  notes.push_back(std::to_string(counts.size()) +
                  " classes, with their pictures for training + validation: " + first_few_of(counts, kMostNamed) + '.');
  note_any(notes, "The scores say nothing of the classes without a picture for validation", unscored);
}

}  // namespace lockstep::jobs
