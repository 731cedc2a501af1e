#pragma once

#include <map>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include <lockstep/models/exported/archive.h>
#include <lockstep/models/exported/schema.h>

namespace lockstep::detail::exported {

struct StoredTensor {
  /// On the CPU. Tied weights are one tensor, and other views of one record share their memory.
  at::Tensor tensor;
  bool is_parameter = false;
  c10::DeviceType exported_on = c10::kCPU;
};

using StoredTensors = std::map<std::string, StoredTensor>;

/// Reads the tensors that `folder + config` lists. Without `with_values` their records are only checked, and they are
/// on the meta device. Those that cannot be read without Python are left out, and added to `problems`.
StoredTensors read_tensors(const Archive& archive, const std::string& folder, const std::string& config,
                           bool with_values, std::vector<std::string>& problems);

}  // namespace lockstep::detail::exported
