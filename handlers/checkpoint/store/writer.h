#pragma once

#include <future>
#include <thread>

#include <lockstep/handlers/checkpoint/store/draft.h>
#include <lockstep/handlers/checkpoint/store/folder.h>

namespace lockstep::detail {

/// Writes snapshots to a folder and prunes it, one at a time. Each rank has a thread for that, which calls no
/// collective: rank 0's finds the others' receipts in the folder, and then makes the checkpoint appear.
///
/// All but the destructor are collectives.
class CheckpointWriter {
 public:
  /// The `folder` must outlive it. A write `in_background` copies the snapshot, and any other leaves only the wait for
  /// the disk to the thread.
  CheckpointWriter(const JobFolder& folder, bool in_background) : folder_(folder), in_background_(in_background) {}
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;

  /// Waits for the write under way, but only briefly if that would hold up the news of a failure.
  ~CheckpointWriter();

  /// Waits for the write under way. If that fails, rank 0 has logged why.
  void wait();

  /// When it returns, the snapshot's tensors may change. After two failures in a row it waits for the write, and throws
  /// if that fails too.
  void start(Snapshot snapshot);

  /// Waits, and returns the path of the latest checkpoint or throws that it was not saved. Empty if there was none.
  std::string finish();

 private:
  using Receipts = std::vector<std::string>;

  void begin(Snapshot snapshot);

  const JobFolder& folder_;
  bool in_background_;
  int failures_in_a_row_ = 0;

  bool awaits_receipts_ = false;            ///< Whether every rank is writing.
  std::promise<Receipts> receipts_;         ///< For rank 0's thread, in case one never appears in the folder.
  std::shared_future<std::string> result_;  ///< The checkpoint's path on rank 0, and elsewhere the rank's receipt.
  std::thread thread_;
};

}  // namespace lockstep::detail
