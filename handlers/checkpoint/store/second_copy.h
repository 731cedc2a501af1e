#pragma once

#include <future>
#include <memory>
#include <optional>
#include <string>

#include <lockstep/handlers/checkpoint/store/draft.h>
#include <lockstep/handlers/checkpoint/store/folder.h>

// Without a shared folder, one more node keeps each checkpoint, in FOLDER/copies/RUN of its own disk. recovery.cpp
// brings those copies back to rank 0. All of it is collective, but for `SecondCopy::wait` and its destructor.

namespace lockstep::detail {

inline std::filesystem::path copies_in(const std::filesystem::path& folder) {
  return folder / "copies";
}

/// What the nodes after that one keep there, so that a job that has lost rank 0's disk knows that it has copies to wait
/// for: a line of the run's name, a space and the job's id.
inline constexpr const char* kCopyNote = ".note";

class SecondCopy {
 public:
  /// The first rank that cannot reach the `folder`, which must outlive this, keeps the copies. Only rank 0's `lineage`
  /// counts.
  SecondCopy(const JobFolder& folder, const Lineage& lineage, KeepRule rule);

  /// When it returns, the snapshot's tensors may change. A failure to write is a warning.
  void start(const Snapshot& snapshot);

  /// For a resumed run: whether the newest copy is of that iteration.
  [[nodiscard]] bool has(int64_t iteration);

  void wait();

 private:
  void leave_note();

  const JobFolder& folder_;
  World world_ = folder_.world.labelled("the checkpoint's second copy");
  int keeper_ = folder_.first_outsider.value();
  Lineage lineage_;
  KeepRule rule_;
  bool has_left_note_ = false;
  std::filesystem::path path_;
  std::unique_ptr<CheckpointFolder> locked_;  ///< On the keeper, once it has a copy.
  std::future<void> written_;                 ///< Last, so that its thread ends before what it uses.
};

/// Which copies a job may go on from.
struct CopyClaim {
  bool takes_any = false;  ///< As with `resume`.
  std::string job_id;      ///< Or else those that this job wrote, unless it is empty.

  [[nodiscard]] bool covers(const std::string& writer) const { return takes_any || writer == job_id; }
};

/// Brings rank 0's folder up to date, if some node has later checkpoints of its run, or if it has none itself. Returns
/// whether it did.
///
/// If it has none, and a node knows of copies that are absent, the job must not begin anew. An elastic one then waits
/// for a node to arrive and throws Stopped, and any other fails.
bool fetch_copies(const JobFolder& folder, const CopyClaim& claim);

/// Fetches the whole copies of the folder's run from `after` one iteration `up_to` another, in place of a damaged
/// checkpoint. Returns whether there were any.
bool fetch_replacements(const JobFolder& folder, int64_t after, int64_t up_to);

}  // namespace lockstep::detail
