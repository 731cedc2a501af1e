#pragma once

#include <vector>

#include <lockstep/distributed/world.h>
#include <lockstep/formats/safetensors.h>

namespace lockstep::detail {

/// Every rank's tensors, on the CPU and in rank order. Ranks may hold any names and shapes. A collective.
inline std::vector<TensorMap> gather_tensors(const World& world, const TensorMap& own) {
  std::vector<TensorMap> all;
  for (const std::string& bytes : world.all_gather(EncodedSafetensors({.tensors = own}).bytes()))
    all.push_back(decode_safetensors(bytes).tensors);
  return all;
}

}  // namespace lockstep::detail
