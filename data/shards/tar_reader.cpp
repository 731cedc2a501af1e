#include <lockstep/data/shards/tar_reader.h>

#include <archive.h>
#include <archive_entry.h>

#include <algorithm>
#include <cctype>
#include <vector>

#include <lockstep/core/error.h>
#include <lockstep/core/file.h>

namespace lockstep::detail {
namespace {

class ArchiveReader final : public TarReader {
 public:
  ArchiveReader(const std::filesystem::path& path, TarPosition start, int64_t max_sample_bytes)
      : path_(path), file_(path), max_sample_bytes_(max_sample_bytes) {
    open_at(0);
    if (start.sample > 0 && archive_filter_code(archive_.get(), 0) == ARCHIVE_FILTER_NONE) {
      open_at(start.byte);
      sample_ = start.sample;
    }
    find_member();
    while (sample_ < start.sample && next()) {
    }
    if (start.sample > 0 && (sample_ != start.sample || member_byte_ != start.byte))
      fail_in_shard("it has changed since the position in it was saved");
  }

  std::optional<TarSample> next() override {
    if (!member_) return std::nullopt;
    TarSample sample{path_, member_->key};
    for (int64_t room = max_sample_bytes_; member_ && member_->key == sample.key; find_member()) {
      if (member_->size > room)
        fail_in_shard(concat(quote(sample.key), " is past the limit of ", max_sample_bytes_, " bytes"));
      room -= member_->size;
      const auto [file, is_new] = sample.files.try_emplace(member_->extension, member_->size, '\0');
      if (!is_new) fail_in_shard(concat(quote(sample.key), " has two files of the kind ", quote(member_->extension)));
      if (archive_read_data(archive_.get(), file->second.data(), file->second.size()) != member_->size)
        fail_on_damage();
    }
    ++sample_;
    return sample;
  }

  [[nodiscard]] TarPosition position() const override { return {sample_, member_byte_}; }

 private:
  struct Member {
    std::string key;
    std::string extension;
    int64_t size;
  };

  static la_ssize_t supply(archive* reading, void* self, const void** block) {
    auto& reader = *static_cast<ArchiveReader*>(self);
    const uint64_t count = std::min<uint64_t>(reader.block_.size(), reader.file_.size() - reader.file_byte_);
    try {
      reader.file_.read(std::exchange(reader.file_byte_, reader.file_byte_ + count), reader.block_.data(), count);
    } catch (const Error& error) {
      archive_set_error(reading, EIO, "%s", error.what());
      return ARCHIVE_FATAL;
    }
    *block = reader.block_.data();
    return static_cast<la_ssize_t>(count);
  }

  void open_at(int64_t byte) {
    if (file_.size() == 0 || std::cmp_greater(byte, file_.size())) fail_in_shard("it is empty or cut short");
    file_byte_ = first_byte_ = byte;
    archive_.reset(archive_read_new());
    archive_read_support_format_tar(archive_.get());
    for (const auto support : {archive_read_support_filter_gzip, archive_read_support_filter_zstd,
                               archive_read_support_filter_xz, archive_read_support_filter_bzip2}) {
      if (byte == 0) support(archive_.get());
    }
    if (archive_read_open(archive_.get(), this, nullptr, supply, nullptr) != ARCHIVE_OK) fail_on_damage();
  }

  /// Moves to the next file that is part of a sample.
  void find_member() {
    for (member_.reset(); !member_;) {
      archive_entry* entry = nullptr;
      const int status = archive_read_next_header(archive_.get(), &entry);
      member_byte_ = first_byte_ + archive_read_header_position(archive_.get());
      if (status == ARCHIVE_EOF) {
        // libarchive takes the end of the file for that of the tar, which has blocks of zeros there.
        if (first_byte_ + archive_filter_bytes(archive_.get(), 0) == member_byte_) fail_in_shard("it is cut short");
        return;
      }
      // A warning says only that a name is not in the locale's encoding.
      if ((status != ARCHIVE_OK && status != ARCHIVE_WARN) || archive_entry_pathname(entry) == nullptr)
        fail_on_damage();
      const std::string path = archive_entry_pathname(entry);
      const size_t name = path.rfind('/') + 1;
      const size_t dot = path.find('.', name);
      const bool is_metadata =
          path.starts_with("__") && (path.find("__/") != std::string::npos || path.starts_with("__MACOSX"));
      if (dot == std::string::npos || dot == name || is_metadata || archive_entry_filetype(entry) == AE_IFDIR) continue;
      if (archive_entry_filetype(entry) != AE_IFREG || archive_entry_hardlink(entry) != nullptr)
        fail_in_shard(quote(path) + " is a link. Make the tar with --dereference and --hard-dereference");
      member_ = {path.substr(0, dot), path.substr(dot + 1), archive_entry_size(entry)};
      for (char& letter : member_->extension)
        letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    }
  }

  [[noreturn]] void fail_in_shard(const std::string& reason) const {
    fail("cannot read the shard ", quote(path_.string()), ": ", reason);
  }

  [[noreturn]] void fail_on_damage() const {
    const char* reason = archive_error_string(archive_.get());
    fail_in_shard(concat("it is not a tar, or is damaged after ", sample_,
                         " samples: ", printable(reason == nullptr ? "" : reason)));
  }

  std::filesystem::path path_;
  InputFile file_;
  int64_t max_sample_bytes_;
  std::vector<char> block_ = std::vector<char>(size_t{1} << 18U);
  uint64_t file_byte_ = 0;
  int64_t first_byte_ = 0;
  std::unique_ptr<archive, decltype(&archive_read_free)> archive_{nullptr, archive_read_free};

  /// The one whose header has been read, and whose contents have not. Nothing at the end.
  std::optional<Member> member_;
  int64_t member_byte_ = 0;
  int64_t sample_ = 0;
};

}  // namespace

std::unique_ptr<TarReader> open_tar(const std::filesystem::path& path, TarPosition start, int64_t max_sample_bytes) {
  return std::make_unique<ArchiveReader>(path, start, max_sample_bytes);
}

}  // namespace lockstep::detail
