#pragma once

#include <deque>
#include <filesystem>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include <lockstep/trackers/formats/record.h>

namespace lockstep::detail {

/// The records that a tracker has yet to take, in order. The newest are in memory, and any older ones in a file of JSON
/// lines, which exists only while it is needed. Any threads may push, and one reads. A full disk makes nothing throw.
class Backlog {
 public:
  static constexpr size_t kMostInMemory = 4096;

  struct Batch {
    std::vector<Record> records;
    size_t count = 0;  ///< What to pop. It includes damaged lines.
    bool has_more = false;
  };

  struct Remains {
    size_t kept = 0;
    size_t lost = 0;
    std::string why_lost;
  };

  using Filter = std::function<bool(const Record&)>;

  explicit Backlog(std::filesystem::path path) : path_(std::move(path)) {}

  /// Whether there may be something to `recover`.
  [[nodiscard]] bool has_files() const;

  /// Takes over what an earlier process left, as far as it passes `keep`, and shows each record to `note`.
  void recover(const Filter& keep, const std::function<void(const Record&)>& note);

  /// Returns how many records are now in memory.
  size_t push(const Record& record);

  /// The oldest records, which stay until `pop`, so that `save` and `close` include those that are under way.
  Batch front(size_t most);
  void pop(size_t count);

  /// Keeps records that the tracker refused, out of the way of later ones.
  void set_aside(const std::vector<Record>& records);

  /// Moves everything to the file, where it survives the process.
  void save();

  /// Leaves all that remains and passes `keep` in the file. Later calls of any kind do nothing.
  Remains close(const Filter& keep);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  bool move_to_file();
  void gather(const Filter& keep);
  [[nodiscard]] std::filesystem::path aside_path() const;

  const std::filesystem::path path_;
  std::mutex mutex_;
  std::deque<Record> memory_;
  size_t in_file_ = 0;  ///< The lines from `offset_` on.
  std::streamoff offset_ = 0;
  size_t unfiltered_ = 0;  ///< The first of those, if `recover` had no room to sort out what fails `keep_`.
  Filter keep_;
  size_t set_aside_ = 0;
  size_t turned_away_ = 0;  ///< In a row.
  size_t lost_ = 0;
  std::string why_lost_;
  bool closed_ = false;
};

}  // namespace lockstep::detail
