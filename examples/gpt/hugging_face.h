#pragma once

// Model folders in Hugging Face's layout.

#include <filesystem>
#include <string>
#include <vector>

#include "gpt/model.h"

namespace gpt {

/// From config.json. Throws if that describes anything but the GPT-2 that Model computes.
Shape read_shape(const std::filesystem::path& folder);

/// From model.safetensors, of any floating-point type, whether saved with the head or without.
void load_pretrained(const Model& model, const std::filesystem::path& folder);

/// Writes a folder that `transformers` loads. The configuration and the tokenizer are those of `pretrained`, unless
/// that is empty.
void save_pretrained(const Model& model, const std::filesystem::path& folder, const std::filesystem::path& pretrained);

/// The text of `tokens`, by the folder's vocab.json or tokenizer.json. Without either, their numbers.
std::string decode(const std::vector<int64_t>& tokens, const std::filesystem::path& folder);

}  // namespace gpt
