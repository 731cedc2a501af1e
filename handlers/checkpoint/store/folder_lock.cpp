#include <lockstep/handlers/checkpoint/store/folder_lock.h>

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include <lockstep/core/error.h>
#include <lockstep/core/log.h>

namespace lockstep::detail {
namespace {

constexpr std::string_view kLockName = ".lock";

struct LockHolder {
  pid_t process = 0;  ///< 0 if it is unknown.
  std::string host;
  std::string boot;  ///< A container that is started again elsewhere has the same host name, and often process ids.

  static LockHolder this_process() {
    return {getpid(), first_line_of("/proc/sys/kernel/hostname"), first_line_of("/proc/sys/kernel/random/boot_id")};
  }

  /// It follows the owner's line.
  static LockHolder named_in(const std::filesystem::path& path) {
    std::ifstream file(path);
    std::string line;
    std::getline(std::getline(file, line), line);
    const std::vector<std::string> words = split(line, '\t');
    if (!file || words.size() != 3) return {};
    return {static_cast<pid_t>(parse_integer(words[0]).value_or(0)), words[1], words[2]};
  }

  [[nodiscard]] bool lives_here() const {
    return process > 0 && boot == this_process().boot && (kill(process, 0) == 0 || errno == EPERM);
  }

  [[nodiscard]] std::string text() const {
    return process > 0 ? concat("process ", process, " on ", printable(host)) : "some process";
  }

  bool operator==(const LockHolder&) const = default;
};

}  // namespace

FolderLock::FolderLock(const std::filesystem::path& folder, Seconds patience) : path_(folder / kLockName) {
  prepare_folder(folder);
  const auto start = std::chrono::steady_clock::now();
  for (bool has_said = false;; has_said = true) {
    // Anew each time, since a user may have removed it.
    file_ = Descriptor(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
    if (!file_) fail_with_errno("cannot write to the checkpoint folder ", quote(folder.string()));
    const Lock outcome = lock_exclusively(file_);
    if (outcome == Lock::Held) set_owner(owner_of(folder));
    if (outcome == Lock::Unsupported) {
      log::warning("the file system of ", quote(folder.string()),
                   " has no locks, so a second job that is started there would take the folder over, and end this one");
    }
    if (outcome != Lock::Busy) return;

    const LockHolder holder = LockHolder::named_in(path_);
    if (holder.lives_here() || std::chrono::steady_clock::now() - start >= patience) {
      fail("another job is using the checkpoint folder ", quote(folder.string()), ": ", holder.text(), " has locked ",
           quote(path_.string()),
           ". End it, or choose another folder. If its node has died, remove that file and pass --resume");
    }
    if (!has_said) {
      log::info("Waiting up to ", patience.count(), " s for ", holder.text(), " to let go of ", quote(path_.string()),
                ". A file server keeps the lock of a dead node for a while");
    }
  }
}

std::string FolderLock::owner_of(const std::filesystem::path& folder) {
  return first_line_of(folder / kLockName);
}

void FolderLock::set_owner(const std::string& job_id) {
  // One write in place, since the lock belongs to this very file. Only the first two lines count.
  const LockHolder holder = LockHolder::this_process();
  const std::string lines = concat(job_id, '\n', holder.process, '\t', holder.host, '\t', holder.boot, '\n');
  if (pwrite(file_.get(), lines.data(), lines.size(), 0) < 0) fail_with_errno("cannot write ", quote(path_.string()));
  is_named_ = true;
}

void FolderLock::check_still_held() const {
  const LockHolder holder = LockHolder::named_in(path_);
  if (is_named_ && holder.process > 0 && holder != LockHolder::this_process())
    fail("another job has taken over ", quote(path_.parent_path().string()), ", as ", holder.text());
}

}  // namespace lockstep::detail
