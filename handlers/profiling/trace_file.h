#pragma once

#include <filesystem>
#include <string>

#include <lockstep/core/trace.h>
#include <lockstep/distributed/world.h>

namespace lockstep::detail {

/// One rank's part of a file in the Trace Event Format. It holds up to 32 MiB of spans, and drops later ones.
class TraceFile {
 public:
  explicit TraceFile(int rank);

  /// `start` counts from a moment that the ranks share.
  void add(SpanKind kind, const std::string& name, int64_t iteration, Seconds start, Seconds length);

  /// Rank 0 writes the parts of all. A collective.
  void write(const World& world, const std::filesystem::path& path);

 private:
  int rank_;
  std::string events_;  ///< Each follows a comma.
};

}  // namespace lockstep::detail
