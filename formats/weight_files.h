#pragma once

#include <filesystem>

#include <lockstep/formats/safetensors.h>

namespace lockstep::detail {

/// The tensors of a safetensors file, of Hugging Face's index of such files, of a folder that holds either under its
/// usual name, or of a checkpoint's model. They stay in their files. For a file from `torch.save`, the error says how
/// to convert it. A checkpoint's model comes with its texts, which say what it has left out.
Safetensors read_weight_files(const std::filesystem::path& path);

/// Whether the file starts as a zip archive does, such as those of `torch.save` and `torch.export.save`.
bool is_zip(const std::filesystem::path& path);

}  // namespace lockstep::detail
