#include <lockstep/jobs/tasks/images/shard_index.h>

#include <glob.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <sstream>

#include <c10/util/ScopeExit.h>

#include <lockstep/core/error.h>
#include <lockstep/core/file.h>
#include <lockstep/data/tar_images.h>

namespace lockstep::jobs {
namespace {

namespace fs = std::filesystem;

/// Adds a shard's pictures, each with its "cls" as the label. Those that it holds compressed are appended to one file.
void index_shard(const fs::path& shard, PictureSet& set) {
  const std::string unpacked_name = "unpacked-pictures";
  const fs::path unpacked_path = set.store / unpacked_name;
  std::ofstream unpacked;
  scan_shard(set.root / shard, [&](const TarSample& sample, const TarOffsets& offsets) {
    const std::string extension = extension_of_picture(sample);
    const std::string name = sample.key + '.' + extension;
    if (!sample.files.contains("cls")) {
      if (sample.files.size() == 1 && (sample.files.contains("txt") || sample.files.contains("md"))) return;
      throw Error(quote(sample.key + '.' + sample.files.begin()->first), " has no ", quote(sample.key + ".cls"),
                  " next to it, with its class's number. If this is an archive of class folders, unpack it. If it is "
                  "unsorted, make it with --sort=name");
    }
    Picture picture{.name = (shard / fs::path(name).relative_path()).lexically_normal(), .holder = shard};
    try {
      picture.label = sample.integer("cls");
      picture.size = std::ssize(sample.at(extension));
    } catch (const Error& error) {
      throw Error("the sample ", quote(sample.key), " is of no use: ", error.what());
    }
    if (picture.label < 0) throw Error(quote(name), " has no class: its 'cls' is ", picture.label);
    if (offsets.contains(extension)) {
      picture.offset = offsets.at(extension);
    } else {
      if (!unpacked.is_open()) unpacked.open(unpacked_path, std::ios::binary | std::ios::app | std::ios::ate);
      picture.holder = unpacked_name;
      picture.is_in_store = true;
      picture.offset = unpacked.tellp();
      if (!(unpacked << sample.at(extension)).flush())
        throw Error("cannot unpack it into ", quote(unpacked_path.string()), ". See whether the disk is full");
    }
    set.pictures.push_back(std::move(picture));
  });
}

/// Empty if there is none.
fs::path class_list_for(const fs::path& root, fs::path shard) {
  while (!shard.empty()) {
    shard = shard.parent_path();
    for (const char* name : {"classes.txt", "classnames.txt"}) {
      if (fs::exists(root / shard / name)) return root / shard / name;
    }
  }
  return {};
}

std::vector<std::string> names_in_class_list(const fs::path& file) {
  constexpr uint64_t kMostBytes = uint64_t{1} << 28U;
  std::istringstream lines(read_file(file, kMostBytes));
  std::vector<std::string> names;
  for (std::string line; std::getline(lines, line);) names.push_back(line.substr(0, line.find('\r')));
  return names;
}

}  // namespace

bool is_named_as_tar(const fs::path& file) {
  return file.extension() == ".tar" || file.extension() == ".tgz" || file.stem().extension() == ".tar";
}

std::vector<fs::path> paths_matching(const fs::path& pattern) {
  glob_t found{};
  const auto release = c10::make_scope_exit([&] { globfree(&found); });
  if (glob(pattern.c_str(), 0, nullptr, &found) != 0) return {};
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

std::vector<fs::path> shards_matching(const fs::path& pattern) {
  if (fs::exists(pattern)) return {pattern};
  std::vector<fs::path> shards;
  for (const fs::path& expanded : expand_shards(pattern)) {
    const std::vector<fs::path> found = paths_matching(expanded);
    if (found.empty()) throw Error("there is no file or folder ", quote(expanded.string()));
    shards.insert(shards.end(), found.begin(), found.end());
  }
  return shards;
}

PictureSet index_shards(const fs::path& root, const std::vector<fs::path>& shards, const fs::path& store) {
  PictureSet set{root, store};
  for (const fs::path& shard : shards) index_shard(shard, set);
  if (set.pictures.empty()) throw Error(quote((root / shards.front()).string()), " holds no pictures");

  const fs::path list = class_list_for(root, shards.front());
  const std::vector<std::string> names = list.empty() ? std::vector<std::string>() : names_in_class_list(list);
  std::map<int64_t, int64_t> labels;
  for (const Picture& picture : set.pictures) labels.try_emplace(picture.label);
  for (auto& [number, label] : labels) {
    if (!list.empty() && (number >= std::ssize(names) || names[number].empty())) {
      throw Error(quote(list.string()), " has no name for the class ", number, ", which belongs on line ", number + 1,
                  ". Its first line names the class 0");
    }
    label = std::ssize(set.classes);
    set.classes.push_back(list.empty() ? std::to_string(number) : names[number]);
  }
  for (Picture& picture : set.pictures) picture.label = labels.at(picture.label);
  return set;
}

}  // namespace lockstep::jobs
