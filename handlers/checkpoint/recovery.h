#pragma once

#include <string>

#include <lockstep/distributed/world.h>
#include <lockstep/handlers/checkpoint/folder.h>

// Bringing second copies back to rank 0, whose `locked` folder the other ranks pass as null. All of it is collective.

namespace lockstep::detail {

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
bool fetch_copies(const World& world, const std::filesystem::path& folder, CheckpointFolder* locked,
                  const CopyClaim& claim);

/// Fetches the whole copies of the folder's run from `after` one iteration `up_to` another, in place of a damaged
/// checkpoint. Returns whether there were any.
bool fetch_replacements(const World& world, const std::filesystem::path& folder, CheckpointFolder* locked,
                        int64_t after, int64_t up_to);

}  // namespace lockstep::detail
