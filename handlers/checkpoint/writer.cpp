#include <lockstep/handlers/checkpoint/writer.h>

#include <lockstep/core/abandoned_threads.h>
#include <lockstep/core/log.h>

namespace lockstep::detail {

CheckpointWriter::CheckpointWriter(const std::filesystem::path& folder, Options options)
    : folder_(std::make_shared<CheckpointFolder>(folder)), options_(options) {}

CheckpointWriter::~CheckpointWriter() {
  constexpr Seconds kPatienceWhenFailing{3};
  const bool hurried = thread_.joinable() && options_.has_peers && std::uncaught_exceptions() > 0;
  if (hurried && result_.wait_for(kPatienceWhenFailing) == std::future_status::timeout) {
    has_abandoned_threads = true;
    thread_.detach();
  }
  wait();
}

void CheckpointWriter::wait() {
  if (thread_.joinable()) thread_.join();
}

void CheckpointWriter::start(const Manifest& manifest, std::map<std::string, StateDict> parts) {
  wait();
  std::packaged_task<std::string()> write(
      [folder = folder_, options = options_, manifest, snapshot = std::move(parts)]() mutable {
        // The task lives as long as its result, and must hold neither the snapshot nor the folder's lock for so long.
        const auto destination = std::exchange(folder, nullptr);
        try {
          const std::filesystem::path path = destination->add(manifest, std::exchange(snapshot, {}));
          destination->prune(options.keep_last, options.keep_best);
          log::debug("Saved ", quote(path.string()));
          return path.string();
        } catch (...) {
          log::error("the checkpoint of iteration ", manifest.iteration,
                     " was not saved, and earlier ones are intact: ", message_of());
          fail("the run's last checkpoint, of iteration ", manifest.iteration, ", could not be saved in ",
               quote(destination->path().string()));
        }
      });
  result_ = write.get_future();
  thread_ = std::thread(std::move(write));
}

std::string CheckpointWriter::finish() {
  wait();
  return result_.valid() ? std::exchange(result_, {}).get() : "";
}

}  // namespace lockstep::detail
