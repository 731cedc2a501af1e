#include <lockstep/jobs/command/run_lock.h>

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <random>

#include <lockstep/core/error.h>
#include <lockstep/core/log.h>
#include <lockstep/distributed/startup/polling.h>
#include <lockstep/jobs/command/run_state.h>

namespace lockstep::jobs {
namespace {

/// The ranks of a job that was just killed take a moment to end.
constexpr Seconds kPatienceForLock{2};

/// NFS keeps the lock of a dead node for a lease of 90 s.
constexpr Seconds kPatienceForLease{120};

/// A container that is started again on another machine has the same host name, but another boot.
std::string token_prefix() {
  return detail::concat(detail::first_line_of("/proc/sys/kernel/hostname"), ' ',
                        detail::first_line_of("/proc/sys/kernel/random/boot_id"), ' ');
}

}  // namespace

RunLock::RunLock(const RunFolder& run, const std::string& token) : run_(run), existing_(run.root) {
  while (!exists(existing_)) existing_ = existing_.parent_path();
  const std::filesystem::path path = file_in(run);
  const auto try_to_take = [&] {
    if (detail::first_line_of(path) == token) return true;
    prepare_folder(run.root);
    detail::Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
    if (!file) detail::fail_with_errno("cannot write ", quote(path.string()));
    // On a file system without locks it goes on, and the Checkpointer warns of that.
    if (flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
    if (!detail::write_all(file.get(), token + '\n') || fsync(file.get()) != 0)
      detail::fail_with_errno("cannot write ", quote(path.string()));
    file_ = std::move(file);
    return true;
  };
  if (detail::poll_until(try_to_take, kPatienceForLock)) return;

  const std::string holder = detail::first_line_of(path);
  const std::string use = detail::concat("another command is using ", quote(shown_path(run.root)), ", on ",
                                         printable(holder.substr(0, holder.find(' '))));
  if (!holder.starts_with(token_prefix())) {
    log::info("Waiting up to ", kPatienceForLease.count(), " s, since ", use, ", unless that node has died");
    if (detail::poll_until(try_to_take, kPatienceForLease)) return;
  }
  throw Error(use, ". Wait for it, end it, or choose another out");
}

RunLock::~RunLock() {
  std::error_code error;
  if (!is_held() || existing_ == run_.root) return;
  if (std::distance(std::filesystem::directory_iterator(run_.root, error), {}) != 1) return;
  std::filesystem::remove(file_in(run_), error);
  for (std::filesystem::path made = run_.root; made != existing_; made = made.parent_path()) rmdir(made.c_str());
}

void RunLock::keep_across_exec() const {
  fcntl(file_.get(), F_SETFD, 0);
}

std::string RunLock::new_token() {
  std::random_device random;
  return detail::concat(token_prefix(), std::hex, random(), random());
}

}  // namespace lockstep::jobs
