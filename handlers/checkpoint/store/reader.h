#pragma once

#include <filesystem>
#include <functional>

#include <lockstep/distributed/world.h>
#include <lockstep/formats/checkpoint_format.h>
#include <lockstep/formats/state_dict.h>

namespace lockstep::detail {

/// Gives every rank the parts of a checkpoint. Unless its folder `is_shared`, only rank 0 reads, and sends a tensor at
/// a time. All of it is collective.
class CheckpointReader {
 public:
  CheckpointReader(const World& world, std::filesystem::path checkpoint, bool is_shared);

  [[nodiscard]] const World& world() const { return world_; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }

  /// Of a per-rank part, what rank 0 saved. Its tensors are read whenever they are used, which all ranks must do alike.
  [[nodiscard]] StateDict open(const std::string& part) const;

  /// Gives `take` this rank's file of a per-rank part. It then inherits those of the ranks that are gone, whose numbers
  /// are this one's modulo the world's size.
  void read_own(const std::string& part, const std::function<void(bool is_inherited, const StateDict&)>& take) const;

 private:
  World world_;
  std::filesystem::path path_;
  bool is_shared_;
  Manifest manifest_;
};

}  // namespace lockstep::detail
