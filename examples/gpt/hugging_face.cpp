#include <algorithm>
#include <map>

#include <nlohmann/json.hpp>

#include <lockstep/core/error.h>
#include <lockstep/core/file.h>
#include <lockstep/formats/weights.h>

#include "gpt/hugging_face.h"

namespace gpt {
namespace {

using lockstep::Error;
using lockstep::quote;
using nlohmann::json;

constexpr uint64_t kMostJsonBytes = uint64_t{256} << 20U;

json read_json(const std::filesystem::path& path) {
  std::string reason = "it holds another kind of value";
  try {
    if (json value = json::parse(lockstep::read_file(path, kMostJsonBytes)); value.is_object()) return value;
  } catch (const json::exception& error) {
    constexpr size_t kLongestReason = 300;  // It quotes the text that it could not read.
    reason = lockstep::printable(std::string_view(error.what()).substr(0, kLongestReason));
  }
  throw Error(quote(path.string()), " is not a JSON object: ", reason, ". Mend it, or download it again");
}

/// GPT-2's vocabulary writes a byte as itself if that is a visible Latin-1 character, and the others from U+0100 on.
std::string bytes_of(const std::string& symbols) {
  static const std::string invisible = [] {
    std::string bytes;
    for (int byte = 0; byte < 256; ++byte) {
      if (byte <= ' ' || (byte >= 0x7F && byte <= 0xA0) || byte == 0xAD) bytes += static_cast<char>(byte);
    }
    return bytes;
  }();
  std::string bytes;
  for (size_t at = 0; at < symbols.size(); ++at) {
    unsigned code = static_cast<unsigned char>(symbols[at]);
    if (code >= 0xC2 && code <= 0xC5 && at + 1 < symbols.size()) {
      code = (code & 0x1FU) << 6U | (static_cast<unsigned char>(symbols[++at]) & 0x3FU);
    }
    bytes += code >= 256 && code - 256 < invisible.size() ? invisible[code - 256] : static_cast<char>(code);
  }
  return bytes;
}

}  // namespace

Shape read_shape(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "config.json";
  const json config = read_json(path);
  const auto refuse = [&](const char* key, const std::string& wanted) {
    throw Error(quote(path.string()), " has ", key, ' ', config.contains(key) ? quote(config[key].dump()) : "missing",
                ", but train_gpt needs ", wanted);
  };
  if (config.value("model_type", json()) != "gpt2") refuse("model_type", "\"gpt2\"");
  // What a key that is absent stands for is what `transformers` takes it for.
  const auto size = [&](const char* key, int64_t usual) {
    constexpr int64_t kMost = int64_t{1} << 20U;
    const json value = config.value(key, json(usual));
    if (!value.is_number_integer() || value < 1 || value > kMost)
      refuse(key, "a whole number from 1 to " + std::to_string(kMost));
    return value.get<int64_t>();
  };
  const json epsilon = config.value("layer_norm_epsilon", json(1e-5));
  if (!epsilon.is_number() || epsilon <= 0) refuse("layer_norm_epsilon", "a number above 0");
  const Shape shape{size("n_layer", 12),       size("n_head", 12),        size("n_embd", 768),
                    size("n_positions", 1024), size("vocab_size", 50257), epsilon.get<double>()};

  const std::vector<std::pair<const char*, json>> accepted{{"activation_function", {"gelu_new", "gelu_pytorch_tanh"}},
                                                           {"n_inner", {nullptr, 4 * shape.width}},
                                                           {"scale_attn_weights", json::array({true})},
                                                           {"scale_attn_by_inverse_layer_idx", json::array({false})},
                                                           {"add_cross_attention", json::array({false})},
                                                           {"tie_word_embeddings", json::array({true})}};
  for (const auto& [key, values] : accepted) {
    if (config.contains(key) && std::find(values.begin(), values.end(), config[key]) == values.end())
      refuse(key, "one of " + values.dump());
  }
  return shape;
}

void load_pretrained(const Model& model, const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "model.safetensors";
  // The embedding and the head are tied, so a file may hold either name.
  bool has_embedding = false;
  const auto only_look = [&](const std::string& name) {
    has_embedding = has_embedding || name.ends_with("wte.weight");
    return std::optional<std::string>();
  };
  lockstep::load_weights(model, path, {.strict = false, .rename = only_look});
  const auto rename = [&](const std::string& name) -> std::optional<std::string> {
    const bool is_mask = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
    if (name == "lm_head.weight" && !has_embedding) return "transformer.wte.weight";
    if (is_mask || name == "lm_head.weight") return std::nullopt;
    return name.starts_with("transformer.") ? name : "transformer." + name;
  };
  lockstep::load_weights(model, path, {.rename = rename, .convert_types = true});
}

void save_pretrained(const Model& model, const std::filesystem::path& folder, const std::filesystem::path& pretrained) {
  const Shape& shape = model.shape();
  json config{{"model_type", "gpt2"},    {"n_layer", shape.layers},      {"n_head", shape.heads},
              {"n_embd", shape.width},   {"n_positions", shape.context}, {"vocab_size", shape.vocabulary},
              {"bos_token_id", nullptr}, {"eos_token_id", nullptr},      {"layer_norm_epsilon", shape.norm_epsilon}};
  if (!pretrained.empty()) config = read_json(pretrained / "config.json");
  config["architectures"] = json::array({"GPT2LMHeadModel"});
  config.erase("torch_dtype");
  config["dtype"] = "float32";
  lockstep::save_weights(model, folder / "model.safetensors");
  lockstep::write_file(folder / "config.json", config.dump(2) + '\n');
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt",
                           "special_tokens_map.json", "added_tokens.json", "generation_config.json"}) {
    if (pretrained.empty() || !exists(pretrained / name)) continue;
    lockstep::write_file(folder / name, lockstep::read_file(pretrained / name, kMostJsonBytes));
  }
}

std::string decode(const std::vector<int64_t>& tokens, const std::filesystem::path& folder) {
  json vocabulary;
  if (exists(folder / "vocab.json")) {
    vocabulary = read_json(folder / "vocab.json");
  } else if (exists(folder / "tokenizer.json")) {
    vocabulary = read_json(folder / "tokenizer.json").value("/model/vocab"_json_pointer, json());
  }
  std::map<int64_t, std::string> symbols;
  for (const auto& [symbol, id] : vocabulary.items()) {
    if (id.is_number_integer()) symbols[id.get<int64_t>()] = symbol;
  }
  std::string text;
  for (const int64_t token : tokens) {
    text += symbols.contains(token) ? bytes_of(symbols[token]) : '<' + std::to_string(token) + '>';
  }
  return text;
}

}  // namespace gpt
