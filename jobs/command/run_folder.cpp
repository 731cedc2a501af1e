#include <lockstep/jobs/run_folder.h>

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>

#include <c10/util/ScopeExit.h>

#include <lockstep/core/error.h>
#include <lockstep/core/file.h>

namespace lockstep::jobs {

namespace fs = std::filesystem;

void replace_folder(const fs::path& folder, const std::function<void(const fs::path&)>& fill) {
  const fs::path partial = folder.parent_path() / detail::concat(detail::kPartialPrefix, folder.filename().string());
  const fs::path former = folder.parent_path() / detail::concat(detail::kPartialPrefix, "former");
  const auto clear = [&] {
    std::error_code ignored;
    for (const fs::path& left : {partial, former}) fs::remove_all(left, ignored);
  };
  clear();
  const auto at_end = c10::make_scope_exit(clear);
  prepare_folder(partial);
  fill(partial);
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(partial)) {
    if (entry.is_directory()) {
      detail::sync_folder(entry);
    } else if (fsync(detail::InputFile(entry).descriptor()) != 0) {
      detail::fail_with_errno("cannot write ", quote(entry.path().string()));
    }
  }
  // Some file systems cannot exchange two folders at once.
  if (renameat2(AT_FDCWD, partial.c_str(), AT_FDCWD, folder.c_str(), RENAME_EXCHANGE) != 0) {
    if (exists(folder)) fs::rename(folder, former);
    fs::rename(partial, folder);
  }
  detail::sync_folder(folder.parent_path());
}

std::string shown_path(const fs::path& path) {
  const fs::path relative = fs::absolute(path).lexically_relative(fs::current_path());
  return printable((*relative.begin() == ".." ? path : relative).string());
}

}  // namespace lockstep::jobs
