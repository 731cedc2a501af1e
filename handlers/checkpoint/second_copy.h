#pragma once

#include <future>
#include <memory>
#include <optional>
#include <string>

#include <lockstep/handlers/checkpoint/lineage.h>
#include <lockstep/handlers/checkpoint/writer.h>

// Without a shared folder, one more node keeps each checkpoint, in FOLDER/copies/RUN of its own disk.

namespace lockstep::detail {

/// All but `wait` and the destructor are collectives.
class SecondCopy {
 public:
  /// The first rank that cannot reach the `folder` keeps the copies. Only rank 0's `lineage` counts.
  SecondCopy(const World& world, const SharedFolder& folder, const Lineage& lineage, CheckpointWriter::Options options);

  /// When it returns, the snapshot's tensors may change. A failure to write is a warning.
  void start(Manifest manifest, const Snapshot& snapshot);

  /// Whether the newest copy is of that iteration.
  [[nodiscard]] bool has(int64_t iteration) const;

  void wait();

 private:
  World world_;
  int keeper_;
  Lineage lineage_;
  CheckpointWriter::Options options_;
  std::filesystem::path path_;
  std::unique_ptr<const CheckpointFolder> locked_;  ///< On the keeper, once it has a copy.
  std::future<void> written_;                       ///< Last, so that its thread ends before what it uses.
};

/// Which copies a job may go on from.
struct CopyClaim {
  bool takes_any = false;  ///< As with `resume`.
  std::string job_id;      ///< Or else those that this job wrote, unless it is empty.
};

/// Brings rank 0's `locked` folder up to date, if some node has later checkpoints of its run, or if it has none itself.
/// Returns whether it did. A collective.
bool fetch_copies(const World& world, const std::filesystem::path& folder, const CheckpointFolder* locked,
                  const CopyClaim& claim);

}  // namespace lockstep::detail
