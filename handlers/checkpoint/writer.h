#pragma once

#include <future>
#include <memory>
#include <thread>

#include <lockstep/handlers/checkpoint/folder.h>

namespace lockstep::detail {

/// Writes snapshots to a folder and prunes it, one at a time, on a thread that calls no collective.
class CheckpointWriter {
 public:
  struct Options {
    int64_t keep_last;
    int64_t keep_best;
    bool has_peers;  ///< Other ranks learn of an exception here only once it has unwound past this object.
  };

  CheckpointWriter(const std::filesystem::path& folder, Options options);
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;

  /// Waits for the write under way, but only briefly if that would hold up the news of a failure.
  ~CheckpointWriter();

  [[nodiscard]] const CheckpointFolder& folder() const { return *folder_; }

  /// Waits for the write under way. If that fails, it has logged why.
  void wait();

  void start(const Manifest& manifest, std::map<std::string, StateDict> parts);

  /// Waits, and returns the path of the latest checkpoint or throws that it was not saved. Empty if there was none.
  std::string finish();

 private:
  std::shared_ptr<const CheckpointFolder> folder_;
  Options options_;
  std::shared_future<std::string> result_;
  std::thread thread_;
};

}  // namespace lockstep::detail
