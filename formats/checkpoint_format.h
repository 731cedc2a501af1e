#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/core/error.h>

// One checkpoint on disk, as docs/reference.md describes it: a folder with a manifest, and for each part one
// safetensors file or one for each rank.

namespace lockstep::detail {

inline constexpr int64_t kCheckpointFormat = 3;
inline constexpr uint64_t kMaxManifestBytes = uint64_t{16} << 20U;
inline constexpr std::string_view kManifestName = "manifest.json";

// The parts that every checkpoint has.
inline constexpr const char* kEnginePart = "engine";
inline constexpr const char* kGeneratorsPart = "generators";

/// Each rank's entries of shared objects that differ from rank 0's, if there are any.
inline constexpr const char* kDifferencesPart = "engine.differences";

/// A supervised trainer's.
inline constexpr const char* kModelPart = "model";

/// The checkpoint is from a later Lockstep. It is not damaged, so an older one must not be taken in its place.
class NewerFormatError : public Error {
 public:
  using Error::Error;
};

/// What tells that a file is as it was written.
struct FileSum {
  uint64_t bytes = 0;
  uint32_t crc32 = 0;

  void extend(std::string_view piece);
  bool operator==(const FileSum&) const = default;
};

enum class PartKind : uint8_t {
  Replicated,  ///< Rank 0's state, which every rank gets back.
  Sharded,     ///< One state, of whose large tensors each rank has saved its share.
  PerRank,     ///< Each rank's own.
};

std::string_view to_string(PartKind kind);

struct Manifest {
  struct Part {
    PartKind kind = PartKind::Replicated;
    std::vector<FileSum> files;  ///< One if it is replicated, and otherwise one for each rank.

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

  // In exact mode: all that a run must share with this one to have its bits, and the fingerprint of the weights.
  std::string exact_terms = {};
  std::string fingerprint = {};

  bool operator==(const Manifest&) const = default;
};

/// Whether `name` is 1 to 100 letters, digits, `_`, `-` and `.`, and does not start with `.`. So it stays in its
/// folder.
bool is_part_name(std::string_view name);

std::filesystem::path rank_folder(const std::filesystem::path& checkpoint, size_t rank);
std::filesystem::path part_path(const std::filesystem::path& checkpoint, const std::string& name,
                                PartKind kind = PartKind::Replicated, size_t rank = 0);

std::string encode_manifest(const Manifest& manifest);
Manifest decode_manifest(std::string_view text);
Manifest read_manifest(const std::filesystem::path& checkpoint);

/// Reads the manifest, and throws unless every file has the size and checksum that it gives. So many `readers` can
/// divide the files among them.
Manifest verify_checkpoint(const std::filesystem::path& checkpoint, size_t reader = 0, size_t readers = 1);

/// The same for one of its parts.
void verify_part(const std::filesystem::path& checkpoint, const Manifest& manifest, const std::string& name,
                 size_t reader = 0, size_t readers = 1);

struct CheckpointEntry {
  std::filesystem::path path;
  int64_t serial;  ///< Counts a folder's checkpoints in the order of their writing.
};

/// Such as "checkpoint-000003-iteration-1400".
std::string checkpoint_name(int64_t serial, int64_t iteration);

/// The checkpoints in `folder`, newest first. There are none if it does not exist.
std::vector<CheckpointEntry> list_checkpoints(const std::filesystem::path& folder);

}  // namespace lockstep::detail
