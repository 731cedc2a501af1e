#include <lockstep/data/shards/tar_reader.h>

#include <algorithm>
#include <unordered_set>

#include <lockstep/core/error.h>
#include <lockstep/data/file_names.h>
#include <lockstep/data/shards/tar_entries.h>
#include <lockstep/data/tar_images.h>

namespace lockstep::detail {
namespace {

/// Whether a file lies in a folder of litter, or in one of WebDataset's own, which are at the top and named as
/// `__this__` is.
bool is_in_other_folder(const std::string& path) {
  std::vector<std::string> folders = split(path.substr(0, path.rfind('/') + 1), '/');
  std::erase_if(folders, [](const std::string& name) { return name.empty() || name == "." || name == ".."; });
  return std::ranges::any_of(folders, is_litter) ||
         (!folders.empty() && folders.front().starts_with("__") && folders.front().ends_with("__"));
}

/// Notices a sample whose files are not neighbours: its key comes again, with a file that it lacked. An unsorted tar
/// shows that early, so the memory is bounded.
class OrderCheck {
 public:
  void check(const TarSample& sample) {
    constexpr size_t kMostRemembered = size_t{1} << 18U;
    const auto hash_of = [&](const std::string& extension) {
      return std::hash<std::string>()(sample.key + '.' + extension);
    };
    const size_t key = std::hash<std::string>()(sample.key);
    const auto is_known = [&](const auto& file) { return seen_.contains(hash_of(file.first)); };
    if (seen_.contains(key) && std::ranges::none_of(sample.files, is_known))
      fail("it is unsorted: the files of ", quote(sample.key), " are not neighbours. Make the tar with --sort=name");
    if (seen_.size() > kMostRemembered) return;
    seen_.insert(key);
    for (const auto& [extension, bytes] : sample.files) seen_.insert(hash_of(extension));
  }

 private:
  std::unordered_set<size_t> seen_;
};

template <class Work>
auto naming_shard(const std::filesystem::path& path, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    fail("cannot read the shard ", quote(path.string()), ": ", error.what());
  }
}

class ArchiveReader final : public TarReader {
 public:
  ArchiveReader(const std::filesystem::path& path, InputFile file, TarPosition start, int64_t max_sample_bytes)
      : path_(path),
        file_(std::move(file)),
        max_sample_bytes_(max_sample_bytes),
        entries_(file_, start.sample > 0 ? start.byte : 0),
        sample_(entries_.byte() > 0 ? start.sample : 0) {
    find_member();
    if (!member_ && sample_ == 0 && !passed_over_.empty()) {
      fail("it has files only in folders that are passed over, such as ", quote(passed_over_),
           ". Make the tar from within the samples' folder");
    }
    while (sample_ < start.sample && member_) read_sample();
    if (start.sample > 0 && (sample_ != start.sample || entries_.byte() != start.byte))
      fail("it has changed since the position in it was saved");
  }

  std::optional<TarSample> next() override {
    if (!member_) return std::nullopt;
    return naming_shard(path_, [&] { return read_sample(); });
  }

  [[nodiscard]] TarPosition position() const override { return {sample_, entries_.byte()}; }

  /// Those of the latest sample.
  [[nodiscard]] const TarOffsets& offsets() const { return offsets_; }

 private:
  struct Member {
    std::string key;
    std::string extension;
    int64_t size;
    std::optional<int64_t> offset;
  };

  TarSample read_sample() {
    TarSample sample{path_, member_->key};
    offsets_.clear();
    const int64_t tar = entries_.tars_ended();
    for (int64_t room = max_sample_bytes_; member_ && member_->key == sample.key; find_member()) {
      // Tars that were joined may well use the same keys.
      if (entries_.tars_ended() != tar && sample.files.contains(member_->extension)) break;
      if (member_->size > room) fail(quote(sample.key), " is past the limit of ", max_sample_bytes_, " bytes");
      room -= member_->size;
      const auto [file, is_new] = sample.files.try_emplace(member_->extension, member_->size, '\0');
      if (!is_new) fail(quote(sample.key), " has two files of the kind ", quote(member_->extension));
      entries_.read(file->second);
      if (member_->offset) offsets_[member_->extension] = *member_->offset;
    }
    order_.check(sample);
    ++sample_;
    return sample;
  }

  /// Moves to the next file that is part of a sample.
  void find_member() {
    member_.reset();
    while (const std::optional<TarEntries::Entry> entry = entries_.next()) {
      const std::string& path = entry->path;
      const size_t name = path.rfind('/') + 1;
      const size_t dot = path.find('.', name);
      if (dot == std::string::npos || dot == name || entry->is_folder) continue;
      if (is_in_other_folder(path)) {
        if (path.find("__meta__/") == std::string::npos) passed_over_ = path;
        continue;
      }
      if (!entry->is_plain_file)
        fail(quote(path), " is a link. Make the tar with --dereference and --hard-dereference");
      member_ = {path.substr(0, dot), in_lower_case(path.substr(dot + 1)), entry->size, entry->offset};
      return;
    }
  }

  std::filesystem::path path_;
  InputFile file_;
  int64_t max_sample_bytes_;
  TarEntries entries_;
  int64_t sample_;
  OrderCheck order_;
  TarOffsets offsets_;
  std::string passed_over_;

  /// The one whose header has been read, and whose contents have not. Nothing at the end.
  std::optional<Member> member_;
};

}  // namespace

std::unique_ptr<TarReader> open_tar(const std::filesystem::path& path, TarPosition start, int64_t max_sample_bytes) {
  InputFile file(path);
  return naming_shard(path,
                      [&] { return std::make_unique<ArchiveReader>(path, std::move(file), start, max_sample_bytes); });
}

}  // namespace lockstep::detail

void lockstep::scan_shard(const std::filesystem::path& shard,
                          const std::function<void(const TarSample& sample, const TarOffsets& offsets)>& visit) {
  detail::InputFile file(shard);
  const auto reader = detail::naming_shard(shard, [&] {
    return std::make_unique<detail::ArchiveReader>(shard, std::move(file), detail::TarPosition(),
                                                   TarShards().max_sample_bytes);
  });
  while (const std::optional<TarSample> sample = reader->next())
    detail::naming_shard(shard, [&] { visit(*sample, reader->offsets()); });
}
