#include <lockstep/trackers/formats/append_file.h>

#include <fcntl.h>
#include <unistd.h>

#include <lockstep/core/error.h>

namespace lockstep::detail {

AppendFile::AppendFile(std::filesystem::path path) : path_(std::move(path)) {
  prepare_folder(path_.parent_path());
  file_ = Descriptor(open(path_.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!file_) fail_with_errno("cannot write ", quote(path_.string()));
}

AppendFile AppendFile::of_lines(const std::filesystem::path& path) {
  AppendFile file(path);
  const uint64_t size = file.size();
  uint64_t end = size;
  for (char last = 0; end > 0; --end) {
    if (pread(file.file_.get(), &last, 1, static_cast<off_t>(end - 1)) != 1 || last == '\n') break;
  }
  if (end != size) file.cut_to(end);
  return file;
}

void AppendFile::append(std::string_view bytes) {
  const uint64_t before = size();
  if (write_all(file_.get(), bytes)) return;
  const int reason = errno;
  [[maybe_unused]] const int undone = ftruncate(file_.get(), static_cast<off_t>(before));
  errno = reason;
  fail_with_errno("cannot write ", quote(path_.string()));
}

void AppendFile::reserve(uint64_t bytes) const {
  fallocate(file_.get(), FALLOC_FL_KEEP_SIZE, static_cast<off_t>(size()), static_cast<off_t>(bytes));
}

void AppendFile::cut_to(uint64_t size) {
  if (ftruncate(file_.get(), static_cast<off_t>(size)) != 0) fail_with_errno("cannot shorten ", quote(path_.string()));
}

uint64_t AppendFile::size() const {
  const off_t end = lseek(file_.get(), 0, SEEK_END);
  if (end < 0) fail_with_errno("cannot write ", quote(path_.string()));
  return end;
}

std::string contents_of(const std::filesystem::path& path) {
  return std::filesystem::exists(path) ? read_file(path, UINT64_MAX) : "";
}

}  // namespace lockstep::detail
