#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/core/file.h>
#include <lockstep/handlers/checkpoint/snapshot.h>

namespace lockstep::detail {

/// The files that one process writes of a checkpoint that is not yet whole. It keeps its first error for its receipt,
/// since the other ranks go on regardless.
class Draft {
 public:
  explicit Draft(std::filesystem::path folder) : folder_(std::move(folder)) {}

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  void append(const std::string& part, PartKind kind, int rank, std::string_view bytes);
  void write(const Snapshot& snapshot, int rank);

  /// Waits for the disk, and returns the receipt: a text of the files' sums, or of the error.
  [[nodiscard]] std::string close();

 private:
  struct File {
    std::string part;
    PartKind kind;
    int rank;
    OutputFile output;
    FileSum sum;
  };

  void noting_error(const std::function<void()>& work);

  std::filesystem::path folder_;
  std::map<std::pair<std::string, int>, File> files_;
  std::optional<std::string> error_;
};

/// Leaves a rank's receipt where rank 0 looks for it. If that fails, it comes with the next collective.
void leave_receipt(const std::filesystem::path& folder, int rank, const std::string& receipt) noexcept;

/// Nothing until it has been left.
std::optional<std::string> find_receipt(const std::filesystem::path& folder, int rank);

/// Writes the manifest of all the `receipts`, and gives the drafts' folder its name. Throws if any has an error.
void publish_checkpoint(const std::filesystem::path& folder, const std::filesystem::path& checkpoint, Manifest manifest,
                        const std::vector<std::string>& receipts);

}  // namespace lockstep::detail
