#pragma once

#include <future>
#include <memory>
#include <optional>
#include <string>

#include <lockstep/handlers/checkpoint/draft.h>
#include <lockstep/handlers/checkpoint/folder.h>
#include <lockstep/handlers/checkpoint/shared_folder.h>

// Without a shared folder, one more node keeps each checkpoint, in FOLDER/copies/RUN of its own disk.

namespace lockstep::detail {

std::filesystem::path copies_in(const std::filesystem::path& folder);

/// What the nodes after that one keep, so that a job that has lost rank 0's disk knows that it has copies to wait for.
struct CopyNote {
  std::string run;
  std::string job_id;

  static std::optional<CopyNote> read(const std::filesystem::path& folder);
  void write(const std::filesystem::path& folder) const;
};

/// All but `wait` and the destructor are collectives.
class SecondCopy {
 public:
  /// The first rank that cannot reach the `folder` keeps the copies. Only rank 0's `lineage` counts.
  SecondCopy(const World& world, const SharedFolder& folder, const Lineage& lineage, KeepRule rule);

  /// When it returns, the snapshot's tensors may change. A failure to write is a warning.
  void start(Manifest manifest, const Snapshot& snapshot);

  /// For a resumed run: whether the newest copy is of that iteration.
  [[nodiscard]] bool has(int64_t iteration);

  void wait();

 private:
  [[nodiscard]] const std::string& job_id() const;
  void leave_note();

  World world_;
  int keeper_;
  Lineage lineage_;
  KeepRule rule_;
  bool has_left_note_ = false;
  std::filesystem::path folder_;
  std::filesystem::path path_;
  std::unique_ptr<CheckpointFolder> locked_;  ///< On the keeper, once it has a copy.
  std::future<void> written_;                 ///< Last, so that its thread ends before what it uses.
};

}  // namespace lockstep::detail
