#pragma once

#include <lockstep/handlers/checkpoint/store/reader.h>
#include <lockstep/handlers/checkpoint/store/second_copy.h>
#include <lockstep/handlers/checkpoint/store/writer.h>
#include <lockstep/handlers/checkpointer.h>

namespace lockstep::detail {

/// Where a job's checkpoints are: their folder, and any second copies. It knows nothing of engines. All but `claim` and
/// the destructor are collectives.
class CheckpointStore {
 public:
  /// Locks the folder, and brings it up to date from any copies. Throws if it is another job's, or if it has
  /// checkpoints that this one is not to resume. A write `in_background` takes a copy of the snapshot.
  CheckpointStore(const World& world, const CheckpointOptions& options, bool in_background);

  /// The newest whole checkpoint, if the job is to resume and there is one. Damaged ones are named and marked. Copies
  /// take their place, or else they are passed over, and it is an error if there are no others.
  [[nodiscard]] std::optional<CheckpointReader> open_to_resume();

  /// Whether that iteration's checkpoint should have a second copy and has none, as when a lone node saved it.
  [[nodiscard]] bool lacks_copy(int64_t iteration) { return second_copy_ && !second_copy_->has(iteration); }

  /// Marks the folder as this job's, so that a restart of it resumes.
  void claim();

  /// Starts to write. When it returns, the snapshot's tensors may change.
  void save(Snapshot snapshot);

  /// Waits until the last snapshot has left this rank's memory.
  void make_room() { writer_.wait(); }

  /// Waits until every rank has ended its writes, whether or not they failed.
  void settle();

  /// Settles, and returns the path of the checkpoint that was last saved or opened. Throws if it could not be saved.
  std::string finish();

 private:
  bool resumes_ = false;
  JobFolder folder_;
  CheckpointWriter writer_;
  std::optional<SecondCopy> second_copy_;
  std::string opened_;
};

}  // namespace lockstep::detail
