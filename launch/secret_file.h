#pragma once

#include <filesystem>

#include <lockstep/distributed/startup/secret.h>

namespace lockstep::launch {

/// In the user's folder of settings. Throws if there is no home folder.
std::filesystem::path secret_file();

/// Makes the file if there is none. Launchers that do so at once, in a shared home, all get the same secret.
detail::Secret read_or_make_secret(const std::filesystem::path& file);

}  // namespace lockstep::launch
