#include <lockstep/jobs/command/fingerprint.h>

#include <algorithm>
#include <set>

#include <lockstep/core/digest.h>
#include <lockstep/core/file.h>
#include <lockstep/data/file_names.h>
#include <lockstep/data/tar_shards.h>
#include <lockstep/formats/checkpoint_format.h>
#include <lockstep/jobs/command/run_state.h>
#include <lockstep/jobs/command/values.h>
#include <lockstep/jobs/tasks/images/shard_index.h>

namespace lockstep::jobs {
namespace {

namespace fs = std::filesystem;

// Of the pictures and of the other files, so many each are measured, and so many read.
constexpr size_t kMostMeasuredFiles = 100'000;
constexpr size_t kMostReadFiles = 1000;

/// The smallest files are read whole until this is spent.
constexpr uint64_t kWholeFileBudget = uint64_t{1} << 30U;

struct SourceFiles {
  fs::path out;
  std::vector<std::string> pictures;
  std::vector<std::string> others;
  std::set<fs::path> followed_links;

  void add_folder(const fs::path& folder) {
    static const std::set<std::string> beside_data{"db",  "ini", "md",  "log",  "out", "err",   "yaml",
                                                   "yml", "sh",  "swp", "html", "tmp", "ipynb", "sbatch"};
    std::error_code error;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
      const std::string name = entry.path().filename();
      if (detail::is_litter(name) || name.starts_with("~$") || name.ends_with('~') || name == "Icon\r") continue;
      if (entry.is_directory(error)) {
        const bool is_new = !entry.is_symlink(error) || followed_links.insert(fs::canonical(entry, error)).second;
        if (is_new && !equivalent(entry.path(), out, error) && !is_run_folder({entry.path()})) add_folder(entry);
        continue;
      }
      const std::string extension = detail::in_lower_case(name.substr(name.rfind('.') + 1));
      if (!beside_data.contains(extension) && entry.is_regular_file(error))
        (detail::is_picture_extension(extension) ? pictures : others).push_back(entry.path());
    }
  }

  void add_pattern(const std::string& pattern) {
    for (const fs::path& shard : expand_shards(pattern)) {
      for (const fs::path& file : paths_matching(shard)) others.push_back(file);
    }
  }
};

/// At most so many, from all over the list.
std::vector<std::string> spread_over(const std::vector<std::string>& files, size_t most) {
  std::vector<std::string> chosen(std::min(files.size(), most));
  for (size_t i = 0; i < chosen.size(); ++i) chosen[i] = files[i * files.size() / chosen.size()];
  return chosen;
}

uint64_t bytes_in_file(const std::string& file) {
  std::error_code unknown;
  return fs::file_size(file, unknown);
}

uint32_t sum_of_blocks(const std::string& path, bool is_whole) {
  constexpr uint64_t kSampledBlocks = 16;
  const detail::InputFile file(path);
  const uint64_t block_size = is_whole ? 1U << 20U : 1U << 14U;
  const uint64_t stride = is_whole ? block_size : std::max(block_size, file.size() / kSampledBlocks);
  detail::FileSum sum;
  std::string block;
  for (uint64_t offset = 0; offset < file.size(); offset += stride) {
    block.resize(std::min(block_size, file.size() - offset));
    file.read(offset, block.data(), block.size());
    sum.extend(block);
  }
  return sum.crc32;
}

void add_file_contents(Digest& digest, const std::vector<std::string>& files) {
  std::multimap<uint64_t, std::string> by_size;
  for (const std::string& file : files) by_size.emplace(bytes_in_file(file), file);
  for (uint64_t spent = 0; const auto& [size, file] : by_size) {
    spent += size;
    try {
      digest.add(sum_of_blocks(file, spent <= kWholeFileBudget));
    } catch (const Error&) {
      digest.add("unreadable");  // The task says so if it needs the file.
    }
  }
}

}  // namespace

std::optional<std::string> fingerprint_of_source(const std::string& source, const fs::path& out) {
  const std::string path = file_part(source);
  Digest digest;
  digest.add(source.substr(path.size()));
  SourceFiles files{out};
  std::error_code unknown;
  const bool is_folder = fs::is_directory(path, unknown);
  if (is_folder) {
    files.add_folder(path);
  } else if (fs::exists(path, unknown)) {
    files.others.push_back(path);
  } else {
    if (path.find_first_of("{*") != std::string::npos) files.add_pattern(path);
    if (files.others.empty()) return std::nullopt;
  }

  for (std::vector<std::string>* group : {&files.pictures, &files.others}) {
    std::ranges::sort(*group);
    for (const std::string_view file : *group) digest.add(is_folder ? file.substr(path.size()) : "");
    for (const std::string& file : spread_over(*group, kMostMeasuredFiles))
      digest.add(static_cast<int64_t>(bytes_in_file(file)));
  }
  for (const std::string& picture : spread_over(files.pictures, kMostReadFiles)) digest.add_file(picture);
  add_file_contents(digest, spread_over(files.others, kMostReadFiles));
  return digest.text();
}

}  // namespace lockstep::jobs
