#pragma once

#include <archive.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/data/shards/unpacking.h>

namespace lockstep::detail {

/// The entries of a tar, and of any that were joined to it. Errors say what is wrong, and do not name the file.
class TarEntries {
 public:
  struct Entry {
    std::string path;
    int64_t size;
    bool is_folder;
    bool is_plain_file;

    /// Where its contents begin, if the file has them as they are.
    std::optional<int64_t> offset;
  };

  /// It starts at `byte` if it can seek there, and otherwise at 0. It refers to `file`.
  TarEntries(const InputFile& file, int64_t byte);

  [[nodiscard]] std::optional<Entry> next();

  /// The contents of the latest entry.
  void read(std::string& contents);

  /// Where the latest entry's header begins in the unpacked file, or the mark of the last tar's end.
  [[nodiscard]] int64_t byte() const { return entry_byte_; }

  /// How many tars have ended so far.
  [[nodiscard]] int64_t tars_ended() const { return tars_ended_; }

 private:
  static la_ssize_t supply(archive* reading, void* self, const void** block);
  bool read_block();
  void open_at(int64_t byte);
  bool open_next_tar();
  [[noreturn]] void fail_on_damage() const;

  std::unique_ptr<Unpacker> source_;
  bool can_seek_;
  std::string source_error_;  ///< libarchive would replace it with a guess.

  /// The latest bytes from `source_`. libarchive has had those before `supplied_`.
  std::vector<char> block_;
  int64_t block_start_ = 0;
  int64_t block_end_ = 0;
  int64_t supplied_ = 0;

  std::unique_ptr<archive, decltype(&archive_read_free)> archive_{nullptr, archive_read_free};
  int64_t opened_at_ = 0;
  std::optional<int64_t> tar_start_;  ///< Unknown after a seek.
  int64_t entry_byte_ = 0;
  int64_t tars_ended_ = 0;
};

}  // namespace lockstep::detail
