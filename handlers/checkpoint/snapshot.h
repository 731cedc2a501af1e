#pragma once

#include <map>
#include <string>

#include <lockstep/formats/checkpoint_format.h>
#include <lockstep/formats/safetensors.h>

namespace lockstep::detail {

/// One rank's files of a checkpoint, as the run state hands them to the store. Only rank 0 has replicated parts.
struct Snapshot {
  struct Part {
    PartKind kind;
    Safetensors file;
  };

  Manifest manifest;  ///< Without its list of parts, which the store makes.

  /// Their tensors may be the run's own, which its next step changes.
  std::map<std::string, Part> parts;
};

}  // namespace lockstep::detail
