#pragma once

// A lone rank's gradients never travel, so between steps their memory can serve the activations, as it does in PyTorch.
// Each bucket is one slot. The tensors over it stay the same objects, and only their memory comes and goes.

#include <lockstep/distributed/step/buckets.h>

namespace lockstep::detail {

/// Gives the bucket's gradients memory, whose contents are arbitrary, unless they have some.
void acquire_gradient_memory(Buckets& memory, size_t bucket);

/// Makes the memory of a gradient that autograd has handed over the slot's own, if the slot has none and it fits.
void adopt_gradient_memory(Buckets& memory, size_t slot, const at::Tensor& gradient);

/// Frees it, unless the program still holds one of those gradients.
void release_gradient_memory(Buckets& memory, size_t bucket);

}  // namespace lockstep::detail
