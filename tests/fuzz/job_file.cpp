// A libFuzzer target for job files. `./run fuzz` builds and runs it.
// Any input must be refused with an Error, or else be the same job once it has been written and read again.

#include <cstdlib>
#include <fstream>

#include <lockstep/core/error.h>
#include <lockstep/jobs/command/keys.h>

namespace lockstep::jobs {

/// In place of the real tasks, which need all of the library.
const std::vector<std::pair<std::string, std::vector<Key>>>& keys_by_task() {
  static const std::vector<std::pair<std::string, std::vector<Key>>> all{
      {"pictures",
       {{"column", Key::Kind::Text}, {"augment.flip", Key::Kind::Flag}, {"augment.crop.least", Key::Kind::Number}}},
      {"arrays", {{"loss", Key::Kind::NameOrPath}}}};
  return all;
}

}  // namespace lockstep::jobs

namespace {

using lockstep::jobs::Job;

const std::filesystem::path& folder() {
  static const auto made = std::filesystem::absolute("build/fuzz/job");
  return made;
}

Job job_in(std::string_view text) {
  create_directories(folder());
  const std::string file = folder() / "job.yaml";
  std::ofstream(file) << text;
  return Job::parse({&file, 1});
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  std::optional<Job> job;
  try {
    job = job_in({reinterpret_cast<const char*>(data), size});
  } catch (const lockstep::Error&) {
    return 0;
  }
  if (job_in(job->to_yaml(folder())).values() != job->values()) std::abort();
  return 0;
}
