#include <lockstep/jobs/tasks/arrays/array_files.h>

#include <algorithm>
#include <cctype>
#include <set>

#include <lockstep/core/error.h>
#include <lockstep/data/arrays.h>

namespace lockstep::jobs {
namespace {

std::string in_lower_case(std::string name) {
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return name;
}

bool has_suffix(const std::filesystem::path& file, std::string_view suffix) {
  return in_lower_case(file.extension().string()) == suffix;
}

/// In order, and without those that are hidden. A file has none.
std::set<std::filesystem::path> visible_entries(const std::filesystem::path& folder) {
  std::set<std::filesystem::path> entries;
  if (!is_directory(folder)) return entries;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (!entry.path().filename().string().starts_with('.')) entries.insert(entry);
  }
  return entries;
}

std::map<std::string, Array> map_arrays(const std::filesystem::path& path) {
  const std::string place = quote(path.string());
  if (!exists(path)) throw Error(place, " does not exist");
  std::map<std::string, Array> arrays;
  const auto add_npy = [&](const std::filesystem::path& file) {
    arrays[file.stem()] = {map_npy(file), quote(file.string())};
  };
  if (is_directory(path)) {
    for (const std::filesystem::path& entry : visible_entries(path)) {
      if (has_suffix(entry, ".npy")) add_npy(entry);
    }
  } else if (has_suffix(path, ".safetensors")) {
    for (const auto& [name, values] : map_safetensors(path).tensors)
      arrays[name] = {values, quote(name) + " in " + place};
  } else if (has_suffix(path, ".npy") || has_suffix(path, ".npz")) {
    add_npy(path);
  }
  if (!arrays.empty()) return arrays;

  std::string hint;
  for (const std::filesystem::path& entry : visible_entries(path)) {
    if (has_suffix(entry, ".npz")) hint = ". Unzip " + quote(entry.filename().string()) + " to get such files";
    if (has_suffix(entry, ".safetensors")) hint = ", such as " + quote(entry.string());
  }
  throw Error(place, " holds no arrays. Give a folder of .npy files, or a safetensors file", hint);
}

}  // namespace

Arrays::Arrays(std::filesystem::path source) : path(std::move(source)), by_name(map_arrays(path)) {
  const Array& first = by_name.begin()->second;
  for (const auto& [name, array] : by_name) {
    if (array.values.dim() == 0 || array.values.numel() == 0)
      throw Error(array.place, " has the shape ", array.values.sizes(), ", but needs a row for each sample");
    if (array.values.size(0) != first.values.size(0)) {
      throw Error(first.place, " has ", first.values.size(0), " rows, but ", array.place, " has ", array.values.size(0),
                  ". Each array needs one row for each sample, along its first dimension. Splits go in folders "
                  "named train and validation");
    }
  }
}

std::string Arrays::listing() const {
  std::string names;
  for (const auto& [name, array] : by_name) names += (names.empty() ? "" : ", ") + quote(name);
  return quote(path.string()) + (by_name.size() == 1 ? " has only the array " : " has the arrays ") + names;
}

ArrayParts array_parts_of(const std::filesystem::path& data) {
  const std::set<std::filesystem::path> entries = visible_entries(data);
  const auto part = [&](std::initializer_list<std::string_view> names) -> std::optional<std::filesystem::path> {
    for (const std::string_view name : names) {
      const auto found = std::ranges::find_if(entries, [&](const std::filesystem::path& entry) {
        return in_lower_case(entry.stem()) == name &&
               (is_directory(entry) ? !entry.has_extension() : has_suffix(entry, ".safetensors"));
      });
      if (found != entries.end()) return *found;
    }
    return std::nullopt;
  };
  const std::optional<std::filesystem::path> train = part({"train", "training"});
  if (train && std::ranges::any_of(entries, [](const auto& entry) { return has_suffix(entry, ".npy"); })) {
    throw Error(quote(data.string()), " has both .npy files and ", quote(train->filename().string()),
                ", so it is unclear which are the data. Move the files, or give that part's own path");
  }
  return {train.value_or(data), part({"validation", "val", "valid", "dev", "test"})};
}

}  // namespace lockstep::jobs
