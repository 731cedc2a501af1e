#include <lockstep/core/file.h>

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <fstream>
#include <mutex>
#include <random>
#include <thread>

#include <lockstep/core/error.h>

namespace lockstep {

namespace fs = std::filesystem;

void write_file(const fs::path& path, std::string_view contents) {
  detail::write_pieces(path, std::array{contents});
}

std::string read_file(const std::filesystem::path& path, uint64_t most_bytes) {
  const detail::InputFile file(path);
  if (file.size() > most_bytes) {
    detail::fail(quote(path.string()), " has ", file.size(), " bytes, which is past the limit of ", most_bytes);
  }
  return file.first_bytes(most_bytes);
}

void prepare_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) detail::fail("cannot create the folder ", quote(folder.string()), ": ", error.message());
  if (access(folder.c_str(), W_OK | X_OK) != 0) {
    detail::fail_with_errno("cannot write to the folder ", quote(folder.string()));
  }
}

namespace detail {

void Descriptor::close() {
  if (descriptor_ >= 0) ::close(release());
}

void ignore_unless_handled(int signal) {
  if (!may_ignore_signals) return;
  if (struct sigaction action{}; sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_DFL) {
    static_cast<void>(std::signal(signal, SIG_IGN));
  }
}

bool write_all(int descriptor, std::string_view bytes) {
  static std::once_flag once;
  std::call_once(once, ignore_unless_handled, SIGXFSZ);  // A write past `ulimit -f` then fails like any other.
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno == EAGAIN) {  // An inherited stream can be non-blocking.
      pollfd writable{.fd = descriptor, .events = POLLOUT};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

OutputFile::OutputFile(fs::path path) : path_(std::move(path)) {
  const fs::path folder = path_.has_parent_path() ? path_.parent_path() : ".";
  prepare_folder(folder);
  partial_ = folder / concat(kPartialPrefix, std::hex, std::random_device()());
  descriptor_ = Descriptor(open(partial_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!descriptor_) fail_with_errno("cannot write ", quote(path_.string()));
}

OutputFile::~OutputFile() {
  if (descriptor_) unlink(partial_.c_str());
}

void OutputFile::append(std::string_view bytes) {
  if (!write_all(descriptor_.get(), bytes)) fail_with_errno("cannot write ", quote(path_.string()));
}

void OutputFile::commit() {
  if (fsync(descriptor_.get()) != 0 || rename(partial_.c_str(), path_.c_str()) != 0)
    fail_with_errno("cannot write ", quote(path_.string()));
  descriptor_.close();
  sync_folder(partial_.parent_path());
}

void write_pieces(const fs::path& path, std::span<const std::string_view> pieces) {
  OutputFile file(path);
  for (const std::string_view piece : pieces) file.append(piece);
  file.commit();
}

void sync_folder(const fs::path& folder) {
  const Descriptor opened(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // EINVAL comes from file systems that have no such operation, as some network ones.
  if (!opened || (fsync(opened.get()) != 0 && errno != EINVAL)) {
    fail_with_errno("cannot sync the folder ", quote(folder.string()));
  }
}

Lock lock_exclusively(const Descriptor& file) {
  for (int tries_left = 40; flock(file.get(), LOCK_EX | LOCK_NB) != 0; --tries_left) {
    if (errno != EWOULDBLOCK && errno != EINTR) return Lock::Unsupported;
    if (tries_left == 0) return Lock::Busy;
    std::this_thread::sleep_for(Seconds(0.05));
  }
  return Lock::Held;
}

InputFile::InputFile(fs::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  if (!descriptor_ || fstat(descriptor_.get(), &status) != 0) fail_with_errno("cannot open ", quote(path_.string()));
  if (!S_ISREG(status.st_mode)) fail("cannot read ", quote(path_.string()), ": it is not a regular file");
  size_ = status.st_size;
}

InputFile::InputFile(const InputFile& other)
    : path_(other.path_), descriptor_(fcntl(other.descriptor(), F_DUPFD_CLOEXEC, 0)), size_(other.size_) {
  if (!descriptor_) fail_with_errno("cannot open ", quote(path_.string()));
}

void InputFile::read(uint64_t offset, void* destination, uint64_t count) const {
  for (uint64_t done = 0; done < count;) {
    const ssize_t got = pread(descriptor_.get(), static_cast<char*>(destination) + done, count - done,
                              static_cast<off_t>(offset + done));
    if (got == 0) fail("cannot read ", quote(path_.string()), ": it ends after ", offset + done, " bytes");
    if (got < 0 && errno != EINTR) fail_with_errno("cannot read ", quote(path_.string()));
    if (got > 0) done += got;
  }
}

std::string InputFile::first_bytes(uint64_t most) const {
  std::string bytes(std::min(size_, most), '\0');
  read(0, bytes.data(), bytes.size());
  return bytes;
}

std::string first_line_of(const fs::path& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

}  // namespace detail
}  // namespace lockstep
