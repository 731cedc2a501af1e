#pragma once

// Finds and maps the arrays of a folder of .npy files, or of a safetensors file.

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include <ATen/core/Tensor.h>

namespace lockstep::jobs {

struct Array {
  at::Tensor values;

  /// For messages, such as "'data/targets.npy'".
  std::string place;
};

/// One or more, which all have the same number of rows, and at least one.
struct Arrays {
  explicit Arrays(std::filesystem::path source);

  /// Such as "'data' has the arrays 'mask', 'x'".
  [[nodiscard]] std::string listing() const;

  std::filesystem::path path;
  std::map<std::string, Array> by_name;
};

struct ArrayParts {
  /// All of the data, unless it has a part by that name.
  std::filesystem::path train;
  std::optional<std::filesystem::path> validation;
};

/// The parts are folders or safetensors files in `data`, with the usual names.
ArrayParts array_parts_of(const std::filesystem::path& data);

}  // namespace lockstep::jobs
