#pragma once

// A lone rank's gradients never travel, so between steps their memory can serve the activations, as it does in PyTorch.
// The tensors over a bucket stay the same objects, and only their memory comes and goes.

#include <lockstep/distributed/step/buckets.h>

namespace lockstep::detail {

/// Gives the bucket's gradients memory, whose contents are arbitrary, unless they have some.
void acquire_gradient_memory(Buckets& memory, size_t bucket);

/// Frees it, unless the program still holds one of those gradients.
void release_gradient_memory(Buckets& memory, size_t bucket);

}  // namespace lockstep::detail
