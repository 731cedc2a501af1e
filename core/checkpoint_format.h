#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/core/error.h>
#include <lockstep/core/state_dict.h>

// One checkpoint on disk, as docs/checkpoints.md describes it: a folder with a manifest and a safetensors file for each
// part.

namespace lockstep::detail {

inline constexpr int64_t kCheckpointFormat = 1;
inline constexpr uint64_t kMaxManifestBytes = uint64_t{1} << 20U;
inline constexpr std::string_view kManifestName = "manifest.json";

// The parts that every checkpoint has.
inline constexpr const char* kEnginePart = "engine";
inline constexpr const char* kGeneratorsPart = "generators";

/// The checkpoint is from a later Lockstep. It is not damaged, so an older one must not be taken in its place.
class NewerFormatError : public Error {
 public:
  using Error::Error;
};

struct Manifest {
  struct Part {
    uint64_t bytes = 0;
    uint32_t crc32 = 0;

    bool operator==(const Part&) const = default;
  };

  int64_t format = kCheckpointFormat;
  std::string written_by;
  int64_t iteration = 0;
  int64_t epoch = 0;
  int64_t world_size = 1;
  std::optional<double> score;  ///< Finite.
  bool lower_is_better = false;
  std::map<std::string, Part> parts;

  bool operator==(const Manifest&) const = default;
};

/// Whether `name` is 1 to 100 letters, digits, `_`, `-` and `.`, and does not start with `.`. So it stays in its
/// folder.
bool is_part_name(std::string_view name);

std::filesystem::path part_path(const std::filesystem::path& checkpoint, const std::string& name);

std::string encode_manifest(const Manifest& manifest);
Manifest decode_manifest(std::string_view text);
Manifest read_manifest(const std::filesystem::path& checkpoint);

/// Reads the manifest, and throws unless every part has the size and checksum that it gives.
Manifest verify_checkpoint(const std::filesystem::path& checkpoint);

/// Writes the parts and their manifest. The folder appears only when all of it is synced.
void write_checkpoint(const std::filesystem::path& checkpoint, Manifest manifest,
                      const std::map<std::string, StateDict>& parts);

struct CheckpointEntry {
  std::filesystem::path path;
  int64_t serial;  ///< Counts a folder's checkpoints in the order of their writing.
};

/// Such as "checkpoint-000003-iteration-1400".
std::string checkpoint_name(int64_t serial, int64_t iteration);

/// The checkpoints in `folder`, newest first. There are none if it does not exist.
std::vector<CheckpointEntry> list_checkpoints(const std::filesystem::path& folder);

}  // namespace lockstep::detail
