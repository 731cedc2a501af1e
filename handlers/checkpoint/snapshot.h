#pragma once

#include <map>
#include <string>

#include <lockstep/formats/checkpoint_format.h>
#include <lockstep/formats/safetensors.h>

namespace lockstep::detail {

/// One rank's files of a checkpoint. Only rank 0 has those of replicated parts.
struct Snapshot {
  struct Part {
    PartKind kind;
    Safetensors file;
  };

  /// Their tensors may be the run's own, which its next step changes.
  std::map<std::string, Part> parts;

  bool has_sharded_parameters = false;
};

/// The same in host memory that training will not change. A tensor that is divided among ranks stays so if it
/// `keeps_shares`, and is otherwise gathered.
Safetensors detached(Safetensors state, bool keeps_shares = false);

}  // namespace lockstep::detail
