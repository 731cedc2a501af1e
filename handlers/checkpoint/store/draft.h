#pragma once

#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/core/file.h>
#include <lockstep/distributed/world.h>
#include <lockstep/handlers/checkpoint/snapshot.h>

namespace lockstep::detail {

/// The files that one process writes of a checkpoint that is not yet whole. It keeps its first error for its receipt,
/// since the other ranks go on regardless.
class Draft {
 public:
  explicit Draft(std::filesystem::path folder) : folder_(std::move(folder)) {}

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  void write(const Snapshot& snapshot, int rank);

  /// Appends each rank's file of a part to the draft of `root`, in bounded memory. Of a replicated part, that is only
  /// rank 0's. A collective.
  void gather(const World& world, const std::string& name, const Snapshot::Part& part, int root);

  /// Waits for the disk, and returns the receipt: a text of the files' sums, or of the error.
  [[nodiscard]] std::string close();

 private:
  struct File {
    OutputFile output;
    FileSum sum;
  };

  void append(const std::string& part, PartKind kind, int rank, std::string_view bytes);
  void noting_error(const std::function<void()>& work);

  std::filesystem::path folder_;
  std::map<std::tuple<std::string, PartKind, int>, File> files_;  ///< By part, kind and rank.
  std::optional<std::string> error_;
};

/// Leaves a rank's receipt where rank 0 looks for it. If that fails, it comes with the next collective.
void leave_receipt(const std::filesystem::path& folder, int rank, const std::string& receipt) noexcept;

/// Waits for the receipts of so many `writers` in the folder, or for them to be `handed_over`: none if the job has
/// failed.
std::vector<std::string> collect_receipts(const std::filesystem::path& folder, std::string own, int writers,
                                          const std::shared_future<std::vector<std::string>>& handed_over);

/// Adds the files of all the `receipts` to the manifest, and writes it. Throws if any has an error.
void write_manifest(const std::filesystem::path& folder, Manifest manifest, const std::vector<std::string>& receipts);

}  // namespace lockstep::detail
