#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <vector>

#include <lockstep/formats/checkpoint_format.h>

namespace lockstep::detail {

/// Which checkpoints stay: the newest of each of the `last` iterations, and the `best` by their scores. So do any that
/// are damaged or cannot be read, and any with a score that this rule cannot rank.
struct KeepRule {
  int64_t last = 1;
  int64_t best = 0;  ///< 0 if this job gives no scores.
  bool lower_is_better = false;
};

/// Prunes a locked folder. It reads the folder once, so a save costs little however many checkpoints are kept.
class Retention {
 public:
  explicit Retention(KeepRule rule) : rule_(rule) {}

  /// Removes those that the folder's `newest` checkpoint has made needless.
  void prune(const CheckpointEntry& newest, const Manifest& manifest);

 private:
  struct Kept {
    std::filesystem::path path;
    int64_t iteration;
    bool is_kept_for_score;
  };

  void admit(const CheckpointEntry& entry, const Manifest& manifest);
  void remove_unless_wanted(int64_t serial);

  KeepRule rule_;
  std::map<int64_t, Kept> kept_;                  ///< By serial.
  std::set<int64_t> last_;                        ///< Serials.
  std::map<int64_t, int64_t> last_by_iteration_;  ///< The same.
  std::set<std::pair<double, int64_t>> best_;     ///< Costs and serials.
};

/// The checkpoints that have a score, best first, and of equals the older. Those that were scored in the other
/// direction than the newest are of another measure, and come last.
std::vector<std::filesystem::path> rank_by_score(const std::filesystem::path& folder);

}  // namespace lockstep::detail
