#pragma once

#include <string>
#include <vector>

#include <lockstep/core/module.h>
#include <lockstep/distributed/world.h>
#include <lockstep/formats/safetensors.h>

namespace lockstep::detail {

/// The CRC-32 of the tensors' elements, in the order of their names, as eight hexadecimal digits.
std::string fingerprint_of(const TensorMap& tensors);

/// Throws on all ranks unless they have the same bits. It blames those that differ from the most. A collective.
void compare_fingerprints(const World& world, const std::vector<NamedTensor>& tensors);

}  // namespace lockstep::detail
