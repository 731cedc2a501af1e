#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include <lockstep/formats/safetensors.h>
#include <lockstep/formats/weight_origin.h>
#include <lockstep/torch_internals/deferred_tensor.h>

// What a checkpoint leaves out of a model's part: frozen weights that another file has, and a tied tensor's further
// names. Two of the part's texts list them.

namespace lockstep::detail {

struct OmittedWeight {
  TensorLayout layout;
  uint32_t crc32;
  std::filesystem::path file;
  std::string entry;

  static OmittedWeight of(const at::Tensor& tensor, const Origin& origin);

  /// Whether its bytes can be read from there. If so, that file is kept open.
  [[nodiscard]] bool is_in(const Origin* origin) const;
};

using OmittedWeights = std::map<std::string, OmittedWeight>;

std::string encode_omitted(const OmittedWeights& omitted);

/// Takes out of `part` the weights that such a text names, and all names but one of each other tensor.
void abridge(Safetensors& part, const std::string& omitted);

OmittedWeights omitted_from(const Safetensors& part);

struct Completion {
  /// The tensor into which that name will be loaded, if any. It stands for the omitted one if it has the same values.
  std::function<at::Tensor(const std::string& name)> target;

  /// Whether a target with other values stands for it all the same.
  std::function<bool(const std::string& name, const OmittedWeight& omitted)> accepts_other;

  /// Where to look besides the file that a weight came from.
  std::vector<std::filesystem::path> files;

  /// The checksums of targets that need then not be read.
  std::map<std::string, uint32_t> known_crc32s;
};

/// The part as it was before `abridge`, with the omitted weights still in their files, of which the target's origin
/// is tried first. If no file has one, that throws when it is used, or at once if it has a target.
Safetensors completed(Safetensors part, const Completion& completion = {});

}  // namespace lockstep::detail
