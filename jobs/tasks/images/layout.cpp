#include <lockstep/jobs/tasks/images/layout.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <set>
#include <sstream>
#include <utility>

#include <lockstep/core/error.h>
#include <lockstep/data/picture_folder.h>
#include <lockstep/jobs/tasks/images/shard_index.h>

namespace lockstep::jobs {
namespace {

namespace fs = std::filesystem;

enum class SplitName : uint8_t { None, Train, Validation, Test };

/// In lower case, and with a space for all that is no letter.
std::string as_plain_words(std::string text) {
  for (char& letter : text) letter = std::isalpha(letter & 0xFF) != 0 ? static_cast<char>(std::tolower(letter)) : ' ';
  return text;
}

/// What the last such word in a path says, as in "Train", "seg_test", "val2017", "trainset" or "shards/dev-003.tar".
SplitName split_named_by(const std::string& path) {
  using enum SplitName;
  static const std::map<std::string, SplitName> names{
      {"train", Train},           {"training", Train}, {"trainval", Train},  {"val", Validation},
      {"valid", Validation},      {"dev", Validation}, {"eval", Validation}, {"evaluation", Validation},
      {"validation", Validation}, {"test", Test},      {"testing", Test}};
  std::istringstream words(as_plain_words(path));
  SplitName name = None;
  for (std::string word; words >> word;) {
    for (const std::string_view ending : {"set", "data", "images"}) {
      if (word.ends_with(ending)) word.resize(word.size() - ending.size());
    }
    if (names.contains(word)) name = names.at(word);
  }
  return name;
}

using FileKind = std::vector<std::string> PictureFolder::*;

/// The paths of the pictures, or of the other files, at any depth.
void gather_paths(const PictureFolder& folder, FileKind kind, std::vector<fs::path>& paths) {
  for (const std::string& name : folder.*kind) paths.push_back(folder.path / name);
  for (const PictureFolder& inner : folder.folders) gather_paths(inner, kind, paths);
}

std::vector<fs::path> paths_under(const PictureFolder& folder, FileKind kind = &PictureFolder::pictures) {
  std::vector<fs::path> paths;
  gather_paths(folder, kind, paths);
  return paths;
}

size_t pictures_under(const PictureFolder& folder) {
  size_t count = folder.pictures.size();
  for (const PictureFolder& inner : folder.folders) count += pictures_under(inner);
  return count;
}

std::vector<PictureFolder*> folders_with_pictures(PictureFolder& folder) {
  std::vector<PictureFolder*> full;
  for (PictureFolder& inner : folder.folders) {
    if (pictures_under(inner) > 0) full.push_back(&inner);
  }
  return full;
}

/// Whether most of its pictures lie in folders of their own, as those of a class seldom do.
bool holds_folders_of_pictures(const PictureFolder& folder) {
  return pictures_under(folder) > 2 * folder.pictures.size();
}

/// Goes down through the folders that unzipping wraps around data.
PictureFolder& unwrapped(PictureFolder& folder) {
  const std::vector<PictureFolder*> full = folders_with_pictures(folder);
  return full.size() == 1 && holds_folders_of_pictures(*full[0]) ? unwrapped(*full[0]) : folder;
}

bool holds_class_folders(PictureFolder& folder) {
  return holds_folders_of_pictures(folder) && folders_with_pictures(unwrapped(folder)).size() > 1;
}

/// The splits of one folder, tar or pattern. Each can be taken once.
class DataLayout {
 public:
  /// Class folders, or else tars.
  struct Part {
    SplitName split;
    std::string title;
    PictureFolder* folder = nullptr;
    std::vector<fs::path> shards = {};
    bool is_taken = false;
  };

  DataLayout(const fs::path& data, fs::path store, PictureNotes& notes)
      : root_(root_of_pictures(data)), store_(std::move(store)), notes_(notes) {
    std::vector<fs::path> files;
    if (fs::is_directory(data)) {
      tree_ = list_pictures(root_);
      files = paths_under(tree_, &PictureFolder::other_files);
    } else {
      for (const fs::path& file : shards_matching(data)) files.push_back(file.lexically_relative(root_));
    }
    if (folders_with_pictures(unwrapped(tree_)).size() < 2 && std::ranges::any_of(files, is_named_as_tar)) {
      divide_shards(files);
    } else if (pictures_under(tree_) > 0) {
      divide_folders(unwrapped(tree_));
    } else {
      const auto archive = std::ranges::find_if(files, [](const fs::path& file) {
        return file.extension() == ".zip" || file.extension() == ".7z" || file.extension() == ".rar";
      });
      if (archive != files.end()) throw Error(title_of(*archive), " is an archive. Unpack it, and name that folder");
      throw Error(quote(data.string()),
                  fs::is_directory(data) ? " holds no pictures" : " is neither a folder nor a tar",
                  ". The data is a folder with a folder of JPEG, PNG or WebP files for each class, or tar shards");
    }
  }

  /// The only part, or those with labels that are the first of these splits to have any.
  std::vector<Part*> find(std::initializer_list<SplitName> splits, const std::vector<std::string>& classes = {}) {
    if (parts_.size() == 1) return parts_[0].is_taken ? std::vector<Part*>() : std::vector{parts_.data()};
    std::vector<Part*> found;
    for (const SplitName split : splits) {
      for (Part& part : parts_) {
        if (part.split == split && has_labels(part, classes)) found.push_back(&part);
      }
      if (!found.empty()) break;
    }
    return found;
  }

  Part& only_of(const std::vector<Part*>& found, const std::string& purpose) const {
    if (found.size() == 1) return *found[0];
    if (!found.empty()) {
      throw Error("both ", found[0]->title, " and ", found[1]->title, " are named as if for ", purpose,
                  ". Name the folders to use, as data=FOLDER validation=FOLDER");
    }
    std::vector<std::string> titles;
    titles.reserve(parts_.size());
    for (const Part& part : parts_) titles.push_back(part.title);
    throw Error(first_few_of(titles), " are splits by their names, but none for ", purpose,
                " has a folder for each class. Sort its pictures into such folders, or name the split to use");
  }

  PictureSet take(Part& part, const std::string& purpose) {
    part.is_taken = true;
    PictureSet set =
        part.folder != nullptr ? take_classes(unwrapped(*part.folder)) : index_shards(root_, part.shards, store_);
    notes_.push_back("The pictures for " + purpose + " come from " + part.title + '.');
    return set;
  }

  /// Splits beside the classes, or of names that are not known here, would be learnt as classes.
  void refuse_hidden_splits(const Part& part) {
    if (part.folder == nullptr) return;
    PictureFolder& parent = unwrapped(*part.folder);
    const std::vector<PictureFolder*> folders = folders_with_pictures(parent);
    for (const PictureFolder* folder : folders) {
      static const std::set<std::string> no_classes{"test", "testing", "val", "validation"};
      if (no_classes.contains(as_plain_words(folder->path.filename()))) fail_on_doubt_about(*folder);
    }
    if (split_named_by(root_.filename() / parent.path) == SplitName::Train) return;
    std::map<fs::path, size_t> holders;
    for (PictureFolder* folder : folders) {
      if (!holds_class_folders(*folder)) continue;
      for (const PictureFolder* inner : folders_with_pictures(unwrapped(*folder))) ++holders[inner->path.filename()];
    }
    std::vector<std::string> shared;
    for (const auto& [name, count] : holders) {
      if (count > 1 && 2 * count > folders.size()) shared.push_back(quote(name.string()));
    }
    if (shared.size() < 2) return;
    throw Error("it is unclear which folders are the classes: those in ", title_of(parent.path),
                " hold folders of the same names, ", first_few_of(shared),
                ". If the outer ones are splits, name them, as data=FOLDER validation=FOLDER. If they are the classes, "
                "move them into a folder named 'train'");
  }

  void note_what_is_left() {
    std::vector<std::string> unused;
    for (const Part& part : parts_) {
      if (part.is_taken) continue;
      unused.push_back(part.title);
      if (part.folder != nullptr) *part.folder = {};
    }
    note_any(notes_, "Not used", unused);
    note_any(notes_, "Left out, as they lie in no class's folder", titles_of(paths_under(tree_)));
  }

 private:
  [[nodiscard]] std::string title_of(const fs::path& path) const {
    return quote((path.empty() ? root_.filename() : root_.filename() / path).string());
  }

  [[nodiscard]] std::vector<std::string> titles_of(const std::vector<fs::path>& paths) const {
    std::vector<std::string> titles;
    titles.reserve(paths.size());
    for (const fs::path& path : paths) titles.push_back(title_of(path));
    return titles;
  }

  [[noreturn]] void fail_on_doubt_about(const PictureFolder& folder) const {
    throw Error("it is unclear whether ", title_of(folder.path),
                " is a split or a class. If it is a class, rename it. If not, keep the classes' folders in a folder by "
                "themselves, and name that as the data");
  }

  void divide_shards(const std::vector<fs::path>& files) {
    std::map<SplitName, std::vector<fs::path>> splits;
    for (const fs::path& file : files) {
      if (is_named_as_tar(file)) splits[split_named_by(file)].push_back(file);
    }
    for (const auto& [split, shards] : splits) {
      const bool is_the_rest = split == SplitName::None && splits.size() > 1 && !splits.contains(SplitName::Train);
      parts_.push_back({is_the_rest ? SplitName::Train : split, first_few_of(titles_of(shards), 1, " "), {}, shards});
    }
  }

  /// "train" and "test tube" may also be classes, so a name alone does not make a split.
  void divide_folders(PictureFolder& top) {
    constexpr size_t kMostBesideSplit = 4;
    std::vector<Part> parts;
    std::vector<Part> named_with_classes;
    std::set<SplitName> names;
    size_t named = 0;
    for (PictureFolder* folder : folders_with_pictures(top)) {
      const Part& part = parts.emplace_back(split_named_by(folder->path.filename()), title_of(folder->path), folder);
      if (part.split == SplitName::None) continue;
      ++named;
      names.insert(part.split);
      if (holds_class_folders(*folder)) named_with_classes.push_back(part);
    }
    if (names.size() > 1 && (2 * named >= parts.size() || named_with_classes.size() > 1)) {
      parts_ = std::move(parts);
    } else if (!named_with_classes.empty() && parts.size() <= kMostBesideSplit + 1) {
      fail_on_doubt_about(*named_with_classes[0].folder);
    } else {
      parts_ = {{SplitName::None, title_of(top.path), &top}};
    }
  }

  /// Pictures without labels often lie in one folder, such as test/unknown/.
  static bool has_labels(const Part& part, const std::vector<std::string>& classes) {
    if (part.folder == nullptr) return true;
    const std::vector<PictureFolder*> folders = folders_with_pictures(unwrapped(*part.folder));
    if (folders.size() != 1 || part.split == SplitName::Train) return !folders.empty();
    return std::ranges::count(classes, folders[0]->path.filename().string()) > 0;
  }

  /// Removes them from the tree, so that what remains there has been left out.
  PictureSet take_classes(PictureFolder& parent) {
    for (const std::string& name : parent.other_files) {
      if (std::error_code error; !fs::exists(root_ / parent.path / name, error))
        throw Error(title_of(parent.path / name), " is a link to nothing. Mend it if it is a class, or remove it");
    }
    PictureSet set{root_, store_};
    std::vector<fs::path> empty;
    std::vector<fs::path> others;
    for (const PictureFolder& folder : std::exchange(parent.folders, {})) {
      const std::vector<fs::path> pictures = paths_under(folder);
      if (pictures.empty()) {
        empty.push_back(folder.path);
        continue;
      }
      gather_paths(folder, &PictureFolder::other_files, others);
      for (const fs::path& picture : pictures) set.pictures.push_back({picture, std::ssize(set.classes)});
      set.classes.push_back(folder.path.filename());
    }
    if (set.classes.empty()) {
      throw Error(title_of(parent.path),
                  " holds pictures, but no folders of them. Sort them into a folder for each class, or name the folder "
                  "that holds those");
    }
    note_any(notes_, "Left out, as they hold no pictures", titles_of(empty));
    note_any(notes_, "Left out, as they are no pictures", titles_of(others));
    return set;
  }

  fs::path root_;
  fs::path store_;
  PictureNotes& notes_;
  PictureFolder tree_;
  std::vector<Part> parts_;
};

}  // namespace

fs::path root_of_pictures(const fs::path& data) {
  fs::path whole = fs::absolute(data).lexically_normal();
  if (fs::is_directory(whole) && whole.has_filename()) return whole;
  shards_matching(data);  // It throws if there is nothing.
  fs::path root = whole.parent_path();
  while (!fs::exists(root)) root = root.parent_path();
  return root;
}

FoundPictures find_training_pictures(const fs::path& data, bool wants_validation, const fs::path& store,
                                     PictureNotes& notes) {
  DataLayout layout(data, store, notes);
  DataLayout::Part& train = layout.only_of(layout.find({SplitName::Train}), "training");
  layout.refuse_hidden_splits(train);
  FoundPictures found{layout.take(train, "training")};
  const auto held_out = layout.find({SplitName::Validation, SplitName::Test}, found.train.classes);
  found.has_own_split = !held_out.empty();
  if (found.has_own_split && wants_validation)
    found.validation = layout.take(layout.only_of(held_out, "validation"), "validation");
  layout.note_what_is_left();
  return found;
}

PictureSet find_validation_pictures(const fs::path& data, const fs::path& store, PictureNotes& notes) {
  DataLayout layout(data, store, notes);
  const auto held_out = layout.find({SplitName::Validation, SplitName::Test});
  PictureSet set = layout.take(layout.only_of(held_out, "validation"), "validation");
  layout.note_what_is_left();
  return set;
}

PictureSet find_unlabelled_pictures(const std::vector<std::string>& sources) {
  PictureSet set;
  for (const fs::path source : sources) {
    if (!fs::exists(source)) throw Error("there is no file or folder ", quote(source.string()));
    if (!fs::is_directory(source)) {
      set.pictures.push_back({source});
      continue;
    }
    const std::vector<fs::path> pictures = paths_under(list_pictures(source));
    if (pictures.empty()) throw Error(quote(source.string()), " holds no pictures");
    for (const fs::path& picture : pictures) set.pictures.push_back({source / picture});
  }
  return set;
}

}  // namespace lockstep::jobs
