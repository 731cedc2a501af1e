#pragma once

#include <memory>

#include <lockstep/distributed/replicated/flat_memory.h>
#include <lockstep/distributed/step/gradient_store.h>

namespace lockstep::detail {

/// The gradients of all buckets keep their memory for as long as the model lives.
std::unique_ptr<GradientStore> make_resident_gradients(Buckets& memory, FlatMemory& flat);

/// For a lone rank on the CPU, whose buckets are one slot each. Its gradients never travel, so they can stay in
/// autograd's own tensors, and between steps their memory can serve the activations, as it does in PyTorch.
std::unique_ptr<GradientStore> make_spare_gradients(Buckets& memory);

}  // namespace lockstep::detail
