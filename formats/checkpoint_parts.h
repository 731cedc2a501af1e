#pragma once

#include <lockstep/formats/checkpoint_format.h>
#include <lockstep/formats/safetensors.h>

// What the files of a checkpoint's part hold.

namespace lockstep::detail {

/// This rank's file of a sharded part. It has the rank's shares of the divided tensors of `state`, and on rank 0 all
/// the other entries too. Nothing is copied.
Safetensors file_of_shares(const Safetensors& state, int rank);

/// A replicated or sharded part, with its tensors whole, or what `rank` saved of a per-rank one. The tensors stay in
/// their files, as with `open_safetensors`.
Safetensors open_part(const std::filesystem::path& checkpoint, const Manifest& manifest, const std::string& name,
                      size_t rank = 0);

/// Before a name, the text by which a model's part marks a buffer that PyTorch's `state_dict` leaves out.
inline constexpr const char* kNonPersistentMark = "non_persistent.";

Safetensors without_non_persistent_buffers(Safetensors part);

}  // namespace lockstep::detail
