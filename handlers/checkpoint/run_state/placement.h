#pragma once

#include <optional>

#include <lockstep/formats/checkpoint_format.h>
#include <lockstep/formats/safetensors.h>

// Where a tensor's values are: whole on this rank, or divided among the ranks. No other handler asks which.

namespace lockstep::detail {

/// This rank's share of a divided tensor, which is flat, and any other tensor as it is.
at::Tensor own_values(const at::Tensor& tensor);
void set_own_values(const at::Tensor& tensor, const at::Tensor& values);

/// A tensor that is placed as `pattern` is, and whose own values are `values`.
at::Tensor placed_like(const at::Tensor& pattern, const at::Tensor& values);

/// Whether this rank has all of its values in dense memory.
bool is_at_hand(const at::Tensor& tensor);

/// Waits until no other rank is still to read this one's shares of `tensors`. A collective if any is divided.
void await_readers(const TensorMap& tensors);

/// The same in host memory that training will not change. Divided tensors are gathered, unless it `keeps_shares`.
Safetensors detached(Safetensors state, bool keeps_shares = false);

/// A tracked object's state, as this rank has it.
struct PlacedState {
  /// A state that is `declared` sharded, but has no divided tensor, is replicated.
  PlacedState(PartKind declared, Safetensors state);

  /// Throws if a checkpoint could not hold it. `name` is the object's.
  void check_can_be_saved(const std::string& name) const;

  [[nodiscard]] bool has_sharded_parameters() const;

  /// What that rank, which is this one, saves of the state or of one of its tensors. Nothing is copied.
  [[nodiscard]] std::optional<Safetensors> file_of(int rank) const;
  [[nodiscard]] std::optional<at::Tensor> values_of(int rank, const at::Tensor& tensor) const;

  PartKind placement;
  Safetensors contents;
};

}  // namespace lockstep::detail
