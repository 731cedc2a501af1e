#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include <c10/util/ScopeExit.h>

#include <lockstep/core/error.h>
#include <lockstep/core/file.h>
#include <lockstep/launch/options.h>

namespace lockstep::launch {
namespace {

/// The file appears whole, and never replaces another. Unlike an exclusive rename, a link does that on NFS too.
void make_secret_file(const std::filesystem::path& file) {
  prepare_folder(file.parent_path());
  std::string draft = file.string() + ".XXXXXX";
  const detail::Descriptor opened(mkstemp(draft.data()));
  if (!opened) detail::fail_with_errno("cannot write ", quote(file.string()));
  const auto remove_draft = c10::make_scope_exit([&] { unlink(draft.c_str()); });
  if (!detail::write_all(opened.get(), detail::random_token() + '\n') || fsync(opened.get()) != 0 ||
      (link(draft.c_str(), file.c_str()) != 0 && errno != EEXIST)) {
    detail::fail_with_errno("cannot write ", quote(file.string()));
  }
}

}  // namespace

std::filesystem::path secret_file() {
  const std::filesystem::path name = "lockstep/secret";
  if (const auto settings = detail::process_variable("XDG_CONFIG_HOME")) return *settings / name;
  if (const auto home = detail::process_variable("HOME")) return *home / (".config" / name);
  detail::fail("HOME is not set");
}

detail::Secret read_or_make_secret(const std::filesystem::path& file) {
  if (access(file.c_str(), F_OK) != 0) make_secret_file(file);
  std::string text = read_file(file, 4096);
  if (struct stat status{}; stat(file.c_str(), &status) != 0 || (status.st_mode & (S_IRWXG | S_IRWXO)) != 0)
    detail::fail("other users have access to ", quote(file.string()), ", which 'chmod 600' ends");
  text.erase(text.find_last_not_of(" \t\r\n") + 1);
  return detail::Secret::checked(text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text, quote(file.string()));
}

}  // namespace lockstep::launch
