#include <lockstep/trackers/delivery/backlog.h>

#include <algorithm>
#include <fstream>
#include <limits>

#include <c10/util/ScopeExit.h>

#include <lockstep/core/error.h>
#include <lockstep/trackers/formats/append_file.h>

namespace lockstep::detail {

namespace fs = std::filesystem;

namespace {

template <class Records>
void append_lines(const fs::path& path, const Records& records) {
  std::string lines;
  for (const Record& record : records) lines += json_line(record);
  AppendFile::of_lines(path).append(lines);
}

void remove_if_present(const fs::path& path) {
  std::error_code ignored;
  fs::remove(path, ignored);
}

}  // namespace

fs::path Backlog::aside_path() const {
  return fs::path(path_).replace_extension(".refused");
}

bool Backlog::has_files() const {
  std::error_code ignored;
  return fs::exists(path_, ignored) || fs::exists(aside_path(), ignored);
}

void Backlog::recover(const Filter& keep, const std::function<void(const Record&)>& note) {
  const std::scoped_lock lock(mutex_);
  try {
    gather(keep);
  } catch (...) {
    keep_ = keep;  // The file serves as it is. What was refused waits for the next time.
  }
  std::ifstream file(path_, std::ios::binary);
  in_file_ = 0;
  for (std::string line; std::getline(file, line) && !file.eof(); ++in_file_) {
    if (const auto record = parse_record(line)) note(*record);
  }
  unfiltered_ = keep_ ? in_file_ : 0;
}

size_t Backlog::push(const Record& record) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return 0;
  // If the disk is full too, it is tried again only now and then.
  if (memory_.size() == kMostInMemory && turned_away_ % kMostInMemory == 0) move_to_file();
  if (memory_.size() < kMostInMemory) {
    memory_.push_back(record);
    turned_away_ = 0;
  } else {
    ++turned_away_;
    ++lost_;
  }
  return memory_.size();
}

Backlog::Batch Backlog::front(size_t most) {
  std::unique_lock lock(mutex_);
  Batch batch{.count = closed_ ? 0 : std::min(most, in_file_ > 0 ? in_file_ : memory_.size())};
  batch.has_more = !closed_ && batch.count < in_file_ + memory_.size();
  if (in_file_ == 0 || closed_) {
    batch.records.assign(memory_.begin(), memory_.begin() + static_cast<ptrdiff_t>(batch.count));
    return batch;
  }
  std::ifstream file(path_, std::ios::binary);
  file.seekg(offset_);
  const size_t unfiltered = unfiltered_;
  lock.unlock();  // These lines are written, and only this thread removes them.

  std::string line;
  size_t whole = 0;
  for (size_t i = 0; i < batch.count && std::getline(file, line); ++i) {
    std::optional<Record> record = parse_record(line);
    whole += record ? 1 : 0;
    if (record && (i >= unfiltered || keep_(*record))) batch.records.push_back(std::move(*record));
  }
  if (whole < batch.count) {
    lock.lock();
    lost_ += batch.count - whole;
    why_lost_ = concat(quote(path_.string()), " was damaged or removed");
  }
  return batch;
}

void Backlog::pop(size_t count) {
  const std::scoped_lock lock(mutex_);
  if (closed_ || count == 0) return;
  // A batch lies all in memory or all in the file, though it may have moved there since `front`.
  if (in_file_ == 0) {
    memory_.erase(memory_.begin(), memory_.begin() + static_cast<ptrdiff_t>(count));
    return;
  }
  in_file_ -= count;
  unfiltered_ -= std::min(unfiltered_, count);
  if (in_file_ == 0) {
    remove_if_present(path_);
    offset_ = 0;
    return;
  }
  std::ifstream file(path_, std::ios::binary);
  file.seekg(offset_);
  for (size_t i = 0; i < count && file.ignore(std::numeric_limits<std::streamsize>::max(), '\n'); ++i)
    offset_ += file.gcount();
}

void Backlog::set_aside(const std::vector<Record>& records) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  try {
    append_lines(aside_path(), records);
    set_aside_ += records.size();
  } catch (...) {
    lost_ += records.size();
    why_lost_ = message_of();
  }
}

void Backlog::save() {
  const std::scoped_lock lock(mutex_);
  if (!closed_) move_to_file();
}

Backlog::Remains Backlog::close(const Filter& keep) {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  if (!move_to_file()) lost_ += memory_.size();
  try {
    gather(keep);
  } catch (...) {
    return {in_file_ + set_aside_, lost_, message_of()};  // Both files stay as they are, for `recover`.
  }
  return {in_file_, lost_, why_lost_};
}

bool Backlog::move_to_file() {
  if (memory_.empty()) return true;
  try {
    append_lines(path_, memory_);
  } catch (...) {
    why_lost_ = message_of();
    return false;
  }
  in_file_ += memory_.size();
  memory_.clear();
  return true;
}

/// Makes one file of what was set aside and what is unread.
void Backlog::gather(const Filter& keep) {
  if (!has_files()) return;
  const fs::path partial = path_.parent_path() / concat(kPartialPrefix, path_.filename().string());
  const auto free_its_room = c10::make_scope_exit([&] { remove_if_present(partial); });
  AppendFile gathered(partial);
  gathered.cut_to(0);
  size_t count = 0;
  for (const auto& [source, start] : {std::pair(aside_path(), std::streamoff(0)), std::pair(path_, offset_)}) {
    std::ifstream file(source, std::ios::binary);
    file.seekg(start);
    std::string lines;
    for (std::string line; std::getline(file, line);) {
      if (const auto record = parse_record(line); !record || !keep(*record)) continue;
      lines.append(line) += '\n';
      if (++count % kMostInMemory == 0) gathered.append(std::exchange(lines, ""));
    }
    gathered.append(lines);
  }
  fs::rename(partial, path_);
  remove_if_present(aside_path());
  if (count == 0) remove_if_present(path_);
  in_file_ = count;
  offset_ = 0;
  set_aside_ = 0;
}

}  // namespace lockstep::detail
